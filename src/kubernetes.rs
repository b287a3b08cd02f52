//! The Kubernetes API, as a pod reaches it with its service account.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use serde::Deserialize;
use ureq::tls::{PemItem, RootCerts, TlsConfig};

use crate::error::{Context, Result, bail, ensure, error};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

pub fn node_labels(node: &str) -> Result<BTreeMap<String, String>> {
    let is_name =
        node.starts_with(char::is_alphanumeric) && node.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    ensure!(is_name, Invalid, "--nodeid {node:?} is not the name of a Kubernetes node");
    get(&format!("/api/v1/nodes/{node}")).map(|node| node.metadata.labels)
}

fn get(path: &str) -> Result<Object> {
    let (Ok(host), Ok(port)) = (env::var("KUBERNETES_SERVICE_HOST"), env::var("KUBERNETES_SERVICE_PORT")) else {
        bail!(Precondition, "the driver is not in a Kubernetes pod; give the node's labels with --node-labels");
    };
    let read = |name| fs::read_to_string(format!("{ACCOUNT}/{name}")).context(format_args!("read {ACCOUNT}/{name}"));
    let (token, authorities) = (read("token")?, read("ca.crt")?);
    let authorities = ureq::tls::parse_pem(authorities.as_bytes()).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    #[allow(deprecated, reason = "the other provider brings a large C build, for one request inside the cluster")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::from(authorities))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let agent = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(TIMEOUT))
        .proxy(None)
        .max_redirects(0)
        .build()
        .new_agent();

    let url = if host.contains(':') {
        format!("https://[{host}]:{port}{path}")
    } else {
        format!("https://{host}:{port}{path}")
    };
    let reply = agent.get(&url).header("authorization", format!("Bearer {}", token.trim())).call();
    let body = reply.and_then(|mut reply| reply.body_mut().read_to_vec()).map_err(|cause| match cause {
        ureq::Error::StatusCode(401 | 403) => error!(Denied, "the service account may not get {path}; grant it that"),
        ureq::Error::StatusCode(404) => error!(Precondition, "Kubernetes has no {path}"),
        _ => error!(Unavailable, "cannot get {url}: {cause}"),
    })?;
    serde_json::from_slice(&body).map_err(|cause| error!(Internal, "unexpected reply from {url}: {cause}"))
}
