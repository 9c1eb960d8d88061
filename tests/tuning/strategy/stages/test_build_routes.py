import json

from tacticopt.backends.tensorrt.routes import read_routes
from tests.fakes import layered as fake

MANY = [(f"-idle{number}", "a|b", "a") for number in range(40)]


def test_the_likeliest_routes_come_first():
    names = ("-other", "-copy_ppg", "-slice_fusion")
    options = [
        {"option": name, "allowed_values": "[on|off]", "default_value": "on"} for name in names
    ]
    routes = read_routes(json.dumps({"tuner_options": options}), {})
    assert [route.knob.name for route in routes] == ["-slice_fusion", "-copy_ppg", "-other"]


def test_a_long_listing_takes_turns_with_optuna(search, layered, monkeypatch):
    monkeypatch.setattr(fake, "ROUTES", [*fake.ROUTES, *MANY])
    result = search(layered(has_routes=True), trials=16)
    origins = [trial.origin for trial in result.record.trials]
    start = origins.index("route")
    assert origins[start : start + 10] == [*["route"] * 6, *["optuna", "route"] * 2]
    assert (result.settings["-fuse"], result.settings["-tile"]) == ("on", "big")


def test_routes_that_were_asked_for_are_not_held_back(search, layered, monkeypatch):
    monkeypatch.setattr(fake, "ROUTES", MANY)
    asked = " ".join(f"{name}=[a|b]" for name, _, _ in MANY[:8])
    result = search(layered(has_routes=True), trials=13, build_routes=asked)
    origins = [trial.origin for trial in result.record.trials]
    assert origins[origins.index("route") :][:8] == ["route"] * 8
