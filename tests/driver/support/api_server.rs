//! A real Kubernetes API server, with an empty etcd.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::{Lab, eventually, optional_path, output_of, shell, skip};

pub struct ApiServer {
    pub dir: PathBuf,
    pub port: u16,
    programs: PathBuf,
}

impl ApiServer {
    /// Starts an API server on `port`, and its etcd on the next two ports. The token `admin` has all rights, and the
    /// token `node` has none. Without the Kubernetes programs, this marks the test as skipped and returns `None`.
    pub fn start(lab: &Lab, port: u16) -> Option<Self> {
        let Some(programs) = optional_path("KUBERNETES_PROGRAMS").map(PathBuf::from) else {
            skip("it needs --all, for a Kubernetes API server");
            return None;
        };
        let (dir, etcd, peers) =
            (lab.path(&format!("kubernetes-{port}")), format!("http://127.0.0.1:{}", port + 1), port + 2);
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("tokens"), "admin,admin,1,system:masters\nnode,node,2\n").unwrap();
        let config = serde_json::json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": format!("https://127.0.0.1:{port}"), "certificate-authority": "apiserver.crt"}}],
            "users": [{"name": "admin", "user": {"token": "admin"}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        });
        fs::write(dir.join("kubeconfig"), config.to_string()).unwrap();
        shell(&format!(
            "cd {dir:?}; openssl genrsa -out key 2048
             etcd --data-dir etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} \
               --listen-peer-urls http://127.0.0.1:{peers} >etcd.log 2>&1 & echo $! >pids
             {programs:?}/kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --secure-port {port} --advertise-address 192.0.2.1 \
               --cert-dir . --service-account-issuer lab --service-account-key-file key --service-account-signing-key-file key \
               --token-auth-file tokens --authorization-mode RBAC >api.log 2>&1 & echo $! >>pids"
        ));
        let server = Self { dir, port, programs };
        eventually("the API server is ready", || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            server.kubectl(&["get", "--raw", "/readyz"]).output().unwrap().status.success()
        });
        Some(server)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.programs.join("kubectl"));
        command.current_dir(&self.dir).args(["--kubeconfig=kubeconfig", "--cache-dir=cache"]).args(arguments);
        command
    }

    /// Wraps `inner` so that it runs as it would in a pod of the namespace `default`, with `token` as the token of its
    /// service account.
    pub fn in_pod(&self, token: &str, inner: &Command) -> Command {
        let (account, dir) = ("/var/run/secrets/kubernetes.io/serviceaccount", &self.dir);
        let script = format!(
            "mount -t tmpfs none /run; mkdir -p {account}; cp {dir:?}/apiserver.crt {account}/ca.crt; printf %s {token} >{account}/token
             mkdir /run/secrets/tokens; printf an-identity-token >/run/secrets/tokens/oidc-token; exec \"$@\""
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script, "sh"]).arg(inner.get_program()).args(inner.get_args());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.envs([("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("POD_NAMESPACE", "default")]);
        command.env("KUBERNETES_SERVICE_PORT", self.port.to_string());
        command
    }

    pub fn apply(&self, objects: &Value) {
        fs::write(self.dir.join("objects.json"), objects.to_string()).unwrap();
        output_of(&mut self.kubectl(&["apply", "--filename=objects.json"]));
    }

    pub fn list(&self, kind: &str) -> Value {
        serde_json::from_str(&output_of(&mut self.kubectl(&["get", kind, "--all-namespaces", "--output=json"])))
            .unwrap()
    }

    pub fn start_binding_claims(&self) {
        shell(&format!(
            "cd {:?}; {:?}/kube-controller-manager --kubeconfig kubeconfig --controllers persistentvolume-binder-controller \
               --leader-elect=false --secure-port 0 >binder.log 2>&1 & echo $! >>pids",
            self.dir, self.programs
        ));
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        shell(&format!("kill -KILL $(cat {:?}/pids) || true", self.dir));
    }
}
