//! The Kubernetes API, as a pod reaches it with its service account.

use std::collections::BTreeMap;
use std::{env, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use ureq::http::Method;

use crate::error::{Context, Result, System, bail, ensure, error};
use crate::https::{Client, Route, Tls};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn is_in_pod() -> bool {
    env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

pub fn own_namespace() -> Result<String> {
    env::var("POD_NAMESPACE").or_else(|_| read_account("namespace"))
}

pub fn own_token() -> Result<SecretString> {
    ensure!(is_in_pod(), Precondition, "the driver is not in a Kubernetes pod, so it has no service account");
    read_account("token").map(Into::into)
}

pub fn node_labels(node: &str) -> Result<BTreeMap<String, String>> {
    ensure!(is_name(node), Invalid, "--nodeid {node:?} is not the name of a Kubernetes node");
    ensure!(
        is_in_pod(),
        Precondition,
        "the driver is not in a Kubernetes pod; give the node's labels with --node-labels"
    );
    let path = format!("/api/v1/nodes/{node}");
    let node = send(&path, None)?.ok_or_else(|| error!(Precondition, "Kubernetes has no {path}"))?;
    Ok(strings(&node["metadata"]["labels"]))
}

/// The UID of the namespace `kube-system`, which lasts as long as the cluster does.
pub fn cluster_uid() -> Result<String> {
    const PATH: &str = "/api/v1/namespaces/kube-system";
    let namespace = send(PATH, None)?.unwrap_or_default();
    let uid = namespace["metadata"]["uid"].as_str().ok_or_else(|| error!(Precondition, "Kubernetes has no {PATH}"))?;
    Ok(uid.to_owned())
}

pub fn has_namespace(name: &str) -> Result<bool> {
    ensure!(is_name(name), Precondition, "{name:?} is not the name of a namespace in Kubernetes");
    Ok(send(&format!("/api/v1/namespaces/{name}"), None)?.is_some())
}

pub fn config_map(namespace: &str, name: &str) -> Result<Option<BTreeMap<String, String>>> {
    Ok(send(&path_of(namespace, "configmaps", name)?, None)?.map(|found| strings(&found["data"])))
}

/// `None` if there is no such Secret.
pub fn secret(namespace: &str, name: &str, key: &str) -> Result<Option<SecretString>> {
    let Some(found) = send(&path_of(namespace, "secrets", name)?, None)? else { return Ok(None) };
    let text = found["data"][key].as_str().and_then(decode);
    text.map(|text| Some(text.into()))
        .ok_or_else(|| error!(Precondition, "the Secret {namespace}/{name} has no text under {key}"))
}

/// All of a Secret that is text.
pub fn whole_secret(namespace: &str, name: &str) -> Result<BTreeMap<String, String>> {
    let all = secret_bytes(namespace, name)?.into_iter();
    Ok(all.filter_map(|(key, value)| Some((key, String::from_utf8(value).ok()?))).collect())
}

pub fn secret_bytes(namespace: &str, name: &str) -> Result<BTreeMap<String, Vec<u8>>> {
    let found = send(&path_of(namespace, "secrets", name)?, None)?;
    let data = strings(&found.ok_or_else(|| error!(Precondition, "it does not exist"))?["data"]);
    Ok(data.into_iter().filter_map(|(key, value)| Some((key, STANDARD.decode(value).ok()?))).collect())
}

fn decode(value: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(value).ok()?).ok()
}

/// A token of another service account, which lasts ten minutes. With an audience, Kubernetes itself does not take it.
pub fn token_of(namespace: &str, account: &str, audience: Option<&str>) -> Result<SecretString> {
    let path = path_of(namespace, "serviceaccounts", account)? + "/token";
    let reply = send(&path, Some(&json!({"spec": {"expirationSeconds": 600, "audiences": audience.as_slice()}})))?
        .unwrap_or_default();
    let token = reply["status"]["token"].as_str().map(Into::into);
    token.ok_or_else(|| error!(Precondition, "Kubernetes has no service account {namespace}/{account}"))
}

fn is_name(text: &str) -> bool {
    text.starts_with(char::is_alphanumeric) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

fn path_of(namespace: &str, kind: &str, name: &str) -> Result<String> {
    ensure!(
        is_name(namespace) && is_name(name),
        Precondition,
        "{namespace:?} and {name:?} are not a namespace and a name in Kubernetes"
    );
    Ok(format!("/api/v1/namespaces/{namespace}/{kind}/{name}"))
}

fn strings(object: &Value) -> BTreeMap<String, String> {
    serde_json::from_value(object.clone()).unwrap_or_default()
}

fn read_account(name: &str) -> Result<String> {
    fs::read_to_string(format!("{ACCOUNT}/{name}"))
        .map(|text| text.trim().to_owned())
        .context(format_args!("read {ACCOUNT}/{name}"))
}

/// Gets the object, or with a body creates it. `None` if it does not exist.
fn send(path: &str, body: Option<&Value>) -> Result<Option<Value>> {
    send_as_pod(path, body).map_err(|error| error.caused_by(System::Kubernetes))
}

fn send_as_pod(path: &str, body: Option<&Value>) -> Result<Option<Value>> {
    let (Ok(host), Ok(port)) = (env::var("KUBERNETES_SERVICE_HOST"), env::var("KUBERNETES_SERVICE_PORT")) else {
        bail!(Precondition, "the driver is not in a Kubernetes pod, so it cannot read {path}");
    };
    let address =
        if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") };
    let (authorities, bearer) = (read_account("ca.crt")?, format!("Bearer {}", own_token()?.expose_secret()));
    let client =
        Client::new(&address, &Tls { authorities: Some(authorities.as_bytes()), ..Tls::default() }, Route::Direct)?;
    let (method, verb) = if body.is_some() { (Method::POST, "create") } else { (Method::GET, "get") };
    match client.send(method, path, &[("authorization", &bearer)], body)? {
        (200 | 201, object @ Value::Object(_)) => Ok(Some(object)),
        (404, _) => Ok(None),
        (401 | 403, _) => bail!(Denied, "the service account may not {verb} {path}; grant it that"),
        (status, _) => bail!(Unavailable, "{address}{path} answered with status {status}"),
    }
}
