"""One real Kubernetes node."""

import json
import os
import secrets
from pathlib import Path

from tests.cluster import images
from tests.cluster.node import WORK, Progress, run, start, wait_for

CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{WORK}/cni" }}
containerd.snapshotter = "native"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options = {{ BinaryName = "{WORK}/runtime" }}
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"webhook": {"enabled": False}, "anonymous": {"enabled": True}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enforceNodeAllocatable": [],
    "evictionHard": {},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "nodeStatusUpdateFrequency": "1s",
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": f"{WORK}/volumes",
}


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get(*arguments):
    return json.loads(kubectl("get", "-o", "json", *arguments))


class Kubernetes:
    def __init__(self):
        (WORK / "cni").mkdir(parents=True)
        token = secrets.token_hex()
        for name, text in {
            "cni/pods.conflist": json.dumps(NETWORK),
            "containerd.toml": CONTAINERD,
            "kubelet.json": json.dumps(KUBELET),
            "runtime": '#!/bin/sh\nexec crun --cgroup-manager=disabled "$@"\n',
            "tokens.csv": f"{token},admin,1,system:masters\n",
            "accounts.key": run("openssl", "genrsa", "2048"),
        }.items():
            (WORK / name).write_text(text)
        (WORK / "runtime").chmod(0o755)
        os.environ["KUBECONFIG"] = str(WORK / "kubeconfig")
        for setting in (
            "set-cluster test --server=https://127.0.0.1:6443 --insecure-skip-tls-verify",
            f"set-credentials admin --token={token}",
            "set-context test --cluster=test --user=admin",
            "use-context test",
        ):
            kubectl("config", *setting.split())

        self.servers = []
        self.serve("containerd -c containerd.toml")
        self.serve("etcd --data-dir etcd --advertise-client-urls http://127.0.0.1:2379")
        self.serve("""kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates
            --bind-address 127.0.0.1 --advertise-address 192.0.2.1 --token-auth-file tokens.csv
            --service-cluster-ip-range 203.0.113.0/24 --service-account-issuer https://node1
            --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
            --authorization-mode RBAC
            --disable-admission-plugins ServiceAccount,TaintNodesByCondition""")
        wait_for(lambda: run("ctr", "version"))
        images.load_all()
        wait_for(lambda: kubectl("get", "--raw", "/readyz"))
        alone = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0"
        self.serve(f"kube-scheduler {alone}")
        self.serve(f"kube-controller-manager {alone} --controllers daemonset,resourcequota")
        self.start_kubelet()
        wait_for(lambda: kubectl("wait", "--for=condition=Ready", "node/node1"))

    def serve(self, command):
        self.servers.append(start(*command.split()))

    def start_kubelet(self):
        self.serve("kubelet --config kubelet.json --kubeconfig kubeconfig --node-ip 192.0.2.1")

    def restart_kubelet(self):
        self.servers[-1].kill()
        self.servers.pop().wait()
        self.start_kubelet()

    def stop(self):
        for server in self.servers:
            server.kill()


class Pod(Progress):
    """In the namespace `team`, which Pod Security holds to its `restricted` level."""

    def __init__(self, name, resource, script, count=1, user=1000, **variables):
        self.name = name
        container = {
            "name": "main",
            "image": "localhost/program:1",
            "imagePullPolicy": "Never",
            "command": ["sh", "-c", script],
            "env": [{"name": key, "value": value} for key, value in variables.items()],
            "resources": {"limits": {f"sluice.gpu/{resource}": count}},
            "securityContext": {
                "runAsUser": user,
                "runAsNonRoot": True,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        spec = {
            "containers": [container],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
        }
        metadata = {"name": name, "namespace": "team"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        uid = json.loads(kubectl("create", "-o", "json", "-f", "-", input=json.dumps(pod)))
        self.output = Path(f"/var/log/pods/team_{name}_{uid['metadata']['uid']}/main/0.log")

    def status(self):
        return get("-n", "team", "pod", self.name)["status"]

    def result(self):
        """The words that it printed, once it has succeeded."""
        wait_for(lambda: self.status()["phase"] == "Succeeded")
        return [word for line in self.output.read_text().splitlines() for word in line.split()[3:]]

    def delete(self):
        kubectl("delete", "-n", "team", "pod", self.name)
