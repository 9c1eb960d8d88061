"""Search and rebuild on a real Ray cluster of two nodes on loopback, and report as JSON.

Usage: python -m tests.workers.on_a_cluster FOLDER. It is a process of its own because Ray reads
its settings as it is imported.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import psutil
from ray._private.node import Node
from ray.cluster_utils import Cluster

import tacticopt
from tacticopt.core.records.progress import Progress
from tests import cases

# It would ask cloud providers' metadata servers where it runs, even with usage reports off.
Node.start_api_server = lambda *arguments, **options: None
NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}


class Saboteur(Progress):
    """Stops a node as the second round of builds begins."""

    def __init__(self, cluster, node):
        self.cluster, self.node, self.rounds = cluster, node, []

    def stage(self, message, spent_s=0.0, budget_s=None):
        if message.startswith("Building"):
            self.rounds.append(message.count(";") + 1)
            if len(self.rounds) == 2:
                (raylet,) = self.node.all_processes["raylet"]
                doomed = psutil.Process(raylet.process.pid).children(recursive=True)
                self.cluster.remove_node(self.node, allow_graceful=False)
                for process in psutil.wait_procs(doomed, timeout=0)[1]:
                    process.kill()


class AgentKiller(Progress):
    """Kills the only agent as the second round of builds begins, and leaves its node alone."""

    def __init__(self):
        self.rounds, self.handler = 0, None

    def stage(self, message, spent_s=0.0, budget_s=None):
        self.rounds += message.startswith("Building")
        if message.startswith("Building") and self.rounds == 2:
            self.handler = signal.getsignal(signal.SIGTERM)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if "ray::Agent" in " ".join(process.cmdline()):
                        process.kill()


def listening():
    processes = psutil.Process().children(recursive=True)
    sockets = (each for process in processes for each in process.net_connections("tcp"))
    return sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})


def main(folder):
    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
    try:
        second = cluster.add_node(**NODE)
        report = {"listening": listening()}
        cases.write(cases.external_data, folder)
        manifest = folder / "tacticopt.toml"
        manifest.write_text('[[models]]\npath = "external_data.onnx"\ntrials = 2')
        command = [sys.executable, "-m", "tacticopt", "rebuild", manifest, "--json"]
        command += ["--cluster", cluster.address, "--store", folder / "store"]
        for title, words in (
            ("unasked", []),
            *((n, ["--backend", "cpu"]) for n in ("first", "second")),
        ):
            report[title] = json.loads(
                subprocess.run([*command, *words], stdout=subprocess.PIPE).stdout
            )

        saboteur = Saboteur(cluster, second)
        result = tacticopt.search(
            cases.write(cases.plain, folder),
            store=folder / "store",
            backend="cpu",
            cluster=cluster.address,
            trials=6,
            progress=saboteur,
        )
        report["rounds"] = saboteur.rounds
        report["failures"] = [trial.failure for trial in result.record.trials]
        report["entry"] = str(result.entry)

        killer, options = AgentKiller(), {"backend": "cpu", "cluster": cluster.address}
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        path = cases.write(cases.plain, folder)
        result = tacticopt.search(
            path, store=folder / "other", trials=4, progress=killer, **options
        )
        report["after_a_kill"] = [trial.failure for trial in result.record.trials]
        report["keeps_handler"] = killer.handler is signal.default_int_handler
        report["left"] = [
            each.name for each in Path(tempfile.gettempdir()).glob("tacticopt-agent-*")
        ]
    finally:
        cluster.shutdown()
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
