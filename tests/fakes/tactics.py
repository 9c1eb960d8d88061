"""The stand-in builder's choice of tactics: logged, selected and cached as TensorRT does it."""

import hashlib

# The last is too slow to be a runner-up, and the first is negative where it is signed.
TIMES_MS = {0xF000000000000001: 0.010, 0x2: 0.012, 0x3: 0.011, 0x4: 0.5}


def choose_tactics(module, logger, config, layers):
    """Each layer's kernel, by name."""

    def log(text):
        logger.log(module.real.ILogger.Severity.VERBOSE, text)

    if "EDITABLE_TIMING_CACHE" in config.flags:
        numbers = [_from_cache(layer, config.cache.fake, log) for layer in layers]
    elif selector := getattr(config, "algorithm_selector", None):
        sites = [
            module.plain("IAlgorithmContext", name=layer, num_inputs=1, num_outputs=1)
            for layer in layers
        ]
        # A layer that the cache has is not timed, and offers nothing but the cached tactic.
        times = dict(list(TIMES_MS.items())[:1]) if config.cache.fake.given else TIMES_MS
        chosen = [_from_selector(module, selector, site, times, log) for site in sites]
        selector.report_algorithms(sites, chosen)
        numbers = [each.algorithm_variant.tactic % (1 << 64) for each in chosen]
    else:
        numbers = [min(TIMES_MS, key=TIMES_MS.get)] * len(layers)
    return {layer: _kernel(number) for layer, number in zip(layers, numbers, strict=True)}


def _kernel(number):
    return f"kernel_{number % 16}"


def _from_selector(module, selector, site, times, log):
    offered = []
    # The same numbers stand for slower kernels in FP32.
    for dtype, factor in (("FLOAT", 2), ("HALF", 1)):
        log(f"*************** Autotuning format combination: {dtype} -> {dtype} ***************")
        log(f"--------------- Timing Runner: {site.name} (CaskConvolution)")
        tensor = module.plain(
            "IAlgorithmIOInfo", dtype=getattr(module.real.DataType, dtype), strides=(8, 1)
        )
        for number, ms in times.items():
            log(f"{site.name} Set Tactic Name: {_kernel(number)} Tactic: {number:#018x}")
            log(f"Tactic: {number:#018x} Time: {factor * ms}")
            signed = number - (number >> 63 << 64)
            algorithm = module.plain(
                "IAlgorithm",
                algorithm_variant=module.plain("IAlgorithmVariant", tactic=signed),
                get_algorithm_io_info=lambda index, tensor=tensor: tensor,
            )
            offered.append((factor * ms, algorithm))
    allowed = selector.select_algorithms(site, [algorithm for _, algorithm in offered])
    return min((offered[index] for index in allowed), key=lambda pair: pair[0])[1]


def _from_cache(layer, cache, log):
    key = f"0x{hashlib.md5(layer.encode()).hexdigest()}"
    best = min(TIMES_MS, key=TIMES_MS.get)
    if cache.given:
        return cache.edits.get(key, best)
    rows = (
        f"{row:>8}, {ms:>10}, {ms / TIMES_MS[best]:>10.5f}, 1.0, {_kernel(number)}, {number:#x}, "
        for row, (number, ms) in enumerate(TIMES_MS.items())
    )
    log("\n".join([f"Autotuning op {layer}(key: {key}):", *rows]))
    log(f"The selected tactic is (tactic hash, cost(in ms)):{best:#x}, {TIMES_MS[best]}")
    return best
