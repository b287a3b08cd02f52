//! Passphrases in one of Vault's key-value stores, where ceph-csi puts them.

use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use ureq::http::Method;

use super::config::{Entry, KmsConfig, Login, ProviderKind};
use super::provider::Store;
use super::{Encryption, SecretLookup, known_tenant};
use crate::error::{Result, bail, ensure, error};
use crate::https::{Client, Route, Tls, escape};
use crate::kubernetes;

pub struct Vault {
    client: Client,
    token: SecretString,
    /// The namespace of a token that this process has logged in for.
    login_namespace: Option<String>,
    namespace: String,
    mount: String,
    folder: String,
    is_versioned: bool,
    destroys: bool,
    is_tenants_choice: bool,
}

impl Vault {
    pub(super) fn connect(
        mut entry: Entry,
        login: Login,
        encryption: &Encryption,
        secrets: SecretLookup<'_>,
    ) -> Result<Self> {
        let tenant = &encryption.tenant;
        // Where a tenant can be asked, it says where its keys are, and must never get the operator's token.
        let given = if login == Login::OwnAccount || !kubernetes::is_in_pod() { secrets("vaultToken")? } else { None };
        if login != Login::OwnAccount && !encryption.skips_tenants {
            entry.apply_section_of(tenant);
        }
        let tenant = (login != Login::OwnAccount && given.is_none()).then(|| known_tenant(tenant)).transpose()?;
        // Vault takes a token with any audience, unless its role names one.
        let takes_any_token =
            entry.get("vaultAddress").is_some() && entry.switch("vaultRolesHaveAudience")? != Some(true);
        let is_tenants_choice = tenant.map_or(Ok(false), |tenant| entry.apply_wishes_of(tenant))?;

        let own_only = |key| entry.get(key).filter(|_| login == Login::OwnAccount);
        let root = own_only("vaultPassphraseRoot").map(|root| root.strip_prefix("/v1/").unwrap_or(root));
        let mut vault = Self {
            client: client(&entry, tenant, secrets)?,
            token: SecretString::default(),
            login_namespace: None,
            namespace: entry.get("vaultNamespace").unwrap_or_default().to_owned(),
            mount: root.or(entry.get("vaultBackendPath")).unwrap_or("secret").to_owned(),
            folder: own_only("vaultPassphrasePath").unwrap_or_default().to_owned(),
            is_versioned: entry.get("vaultBackend") == Some("kv-v2"),
            destroys: entry.switch("vaultDestroyKeys")?.unwrap_or(true),
            is_tenants_choice,
        };
        let is_given = given.is_some();
        vault.token = match (given, tenant) {
            (Some(token), _) => token,
            (None, None) => vault
                .log_in(&entry, &kubernetes::own_token().map_err(|error| error.about("no vaultToken is given"))?)?,
            (None, Some(tenant)) if login == Login::TenantAccount => {
                ensure!(
                    !(is_tenants_choice && takes_any_token),
                    Precondition,
                    "the ConfigMap of {tenant} names another Vault, which could use the token that it gets at this entry's; \
                     give the roles in this entry's Vault an audience, and then set vaultRolesHaveAudience"
                );
                // Without an audience, the tenant's server could act as that account in Kubernetes.
                let audience = vault.tenants_choice().map(str::to_owned);
                let account = entry.get("tenantSAName").unwrap_or("ceph-csi-vault-sa");
                vault.log_in(&entry, &kubernetes::token_of(tenant, account, audience.as_deref())?)?
            }
            (None, Some(tenant)) => {
                let name = entry.get("tenantTokenName").unwrap_or("ceph-csi-kms-token");
                kubernetes::secret(tenant, name, "token")?
                    .ok_or_else(|| error!(Precondition, "the Secret {tenant}/{name} does not exist"))?
            }
        };
        if is_given {
            renew(&vault.client, &vault.token, &vault.namespace);
        }
        if !matches!(entry.get("vaultBackend"), Some("kv" | "kv-v2")) {
            let mount = vault.send(Method::GET, &["sys/internal/ui/mounts", &vault.mount], None)?;
            vault.is_versioned = mount["data"]["options"]["version"] == "2";
        }
        Ok(vault)
    }

    fn log_in(&mut self, entry: &Entry, account_token: &SecretString) -> Result<SecretString> {
        let mount = auth_mount(entry.get("vaultAuthPath").unwrap_or("kubernetes"));
        let body =
            json!({"role": entry.get("vaultRole").unwrap_or("csi-kubernetes"), "jwt": account_token.expose_secret()});
        let namespace = entry.get("vaultAuthNamespace").unwrap_or(&self.namespace).to_owned();
        let reply = self.send_in(&namespace, Method::POST, &["auth", &mount, "login"], Some(&body))?;
        self.login_namespace = Some(namespace);
        reply["auth"]["client_token"]
            .as_str()
            .map(Into::into)
            .ok_or_else(|| error!(Precondition, "Vault's login gave no token"))
    }

    fn path<'a>(&'a self, part: &'a str, name: &'a str) -> [&'a str; 4] {
        [&self.mount, if self.is_versioned { part } else { "" }, &self.folder, name]
    }

    fn send(&self, method: Method, path: &[&str], body: Option<&Value>) -> Result<Value> {
        self.send_in(&self.namespace, method, path, body)
    }

    /// A missing secret gives an answer with no data. A missing store is an error.
    fn send_in(&self, namespace: &str, method: Method, path: &[&str], body: Option<&Value>) -> Result<Value> {
        let parts = path.iter().flat_map(|part| part.split('/')).filter(|part| !part.is_empty());
        let path: String = ["v1"].into_iter().chain(parts).map(|part| format!("/{}", escape(part))).collect();
        let headers = [("x-vault-token", self.token.expose_secret().trim()), ("x-vault-namespace", namespace)];
        let (status, reply) = self.client.send(method, &path, &headers, body)?;
        let complaints = ["errors", "warnings"].into_iter().flat_map(|key| reply[key].as_array()).flatten();
        let words: Vec<&str> = complaints.filter_map(Value::as_str).flat_map(str::split_whitespace).collect();
        let words = words.join(" ");
        match status {
            200 | 204 => Ok(reply),
            404 if words.is_empty() && reply.is_object() => Ok(reply),
            401 | 403 => bail!(Denied, "Vault refused {path}: {words}; check the token or the role, and its policy"),
            400 | 404 | 405 => bail!(Precondition, "Vault cannot serve {path}: {words}; check the KMS entry"),
            _ => bail!(Unavailable, "Vault answered {path} with status {status}: {words}"),
        }
    }
}

impl Store for Vault {
    fn put(&self, name: &str, passphrase: &SecretString) -> Result<()> {
        let stored = json!({"data": {"passphrase": passphrase.expose_secret()}});
        let body = if self.is_versioned { json!({"data": stored}) } else { stored };
        self.send(Method::POST, &self.path("data", name), Some(&body)).map(drop)
    }

    fn get(&self, name: &str) -> Result<Option<SecretString>> {
        let reply = self.send(Method::GET, &self.path("data", name), None)?;
        let stored = if self.is_versioned { &reply["data"]["data"] } else { &reply["data"] };
        match stored["data"]["passphrase"].as_str() {
            None if !stored.is_null() => {
                bail!(Precondition, "Vault's secret {name} holds no passphrase; is vaultBackend right?")
            }
            passphrase => Ok(passphrase.map(Into::into)),
        }
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.send(Method::DELETE, &self.path(if self.destroys { "metadata" } else { "data" }, name), None).map(drop)
    }

    fn tenants_choice(&self) -> Option<&str> {
        self.is_tenants_choice.then(|| self.client.address())
    }
}

/// Returns how long the token lasts from now on. `None` for one that needs no renewal or gets none, which its next use shows.
fn renew(client: &Client, token: &SecretString, namespace: &str) -> Option<Duration> {
    let headers = [("x-vault-token", token.expose_secret().trim()), ("x-vault-namespace", namespace)];
    let (_, reply) = client.send(Method::POST, "/v1/auth/token/renew-self", &headers, Some(&json!({}))).ok()?;
    reply["auth"]["lease_duration"].as_u64().filter(|seconds| *seconds > 0).map(Duration::from_secs)
}

/// Renews the `vaultToken` among `secrets` at each Vault that it is used for, and returns the shortest life that it has got.
pub fn renew_vault_tokens(config: &KmsConfig, secrets: SecretLookup<'_>) -> Option<Duration> {
    let token = secrets("vaultToken").ok()??;
    let renew_at = |entry: Entry| {
        let ProviderKind::Vault(login) = entry.kind else { return None };
        let client = (login == Login::OwnAccount || !kubernetes::is_in_pod()).then(|| client(&entry, None, secrets))?;
        renew(&client.ok()?, &token, entry.get("vaultNamespace").unwrap_or_default())
    };
    config.entries().into_iter().filter_map(renew_at).min()
}

impl Drop for Vault {
    /// Each login would otherwise leave a lease behind.
    fn drop(&mut self) {
        if let Some(namespace) = &self.login_namespace
            && let Err(error) = self.send_in(namespace, Method::POST, &["auth/token/revoke-self"], Some(&json!({})))
        {
            tracing::debug!("{error}");
        }
    }
}

/// What stands between the parts `auth` and `login`, or else all of it.
fn auth_mount(path: &str) -> String {
    let parts = path.split('/').take_while(|part| *part != "login");
    let between: Vec<_> = parts.clone().skip_while(|part| *part != "auth").skip(1).collect();
    if between.is_empty() { parts.collect() } else { between }.join("/")
}

/// With a tenant, certificates are Secrets in its namespace or the driver's. Without, they are among `secrets`.
fn client(entry: &Entry, tenant: Option<&str>, secrets: SecretLookup<'_>) -> Result<Client> {
    let pem = |setting: &str, key: &str| {
        let Some(name) = entry.get(setting) else { return Ok(None) };
        let mut found = tenant.map_or_else(|| secrets(name), |tenant| kubernetes::secret(tenant, name, key))?;
        if found.is_none() && kubernetes::is_in_pod() {
            found = kubernetes::secret(&kubernetes::own_namespace()?, name, key)?;
        }
        found.map(Some).ok_or_else(|| error!(Precondition, "{setting} names {name:?}, which is not there"))
    };
    let (authorities, certificate) = (pem("vaultCAFromSecret", "cert")?, pem("vaultClientCertFromSecret", "cert")?);
    let key = pem("vaultClientCertKeyFromSecret", "key")?;
    ensure!(
        certificate.is_some() == key.is_some(),
        Precondition,
        "give both vaultClientCertFromSecret and vaultClientCertKeyFromSecret, or neither"
    );
    let [authorities, certificate, key] =
        [&authorities, &certificate, &key].map(|pem| pem.as_ref().map(|pem| pem.expose_secret().as_bytes()));
    let skips = entry.switch("vaultCAVerify")?.map(|verifies| !verifies).or(entry.switch("vaultSkipVerify")?);
    let tls = Tls {
        authorities,
        skip_verification: skips.unwrap_or(false),
        identity: certificate.zip(key),
        server_name: entry.get("vaultTLSServerName"),
    };
    Client::new(entry.require("vaultAddress")?, &tls, Route::AsDirected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_auth_path_is_cut_at_whole_parts() {
        for (path, mount) in [
            ("/v1/auth/kubernetes/login", "kubernetes"),
            ("auth/k8s-auth/prod/login", "k8s-auth/prod"),
            ("k8s-auth/prod", "k8s-auth/prod"),
            ("prod/login", "prod"),
        ] {
            assert_eq!(auth_mount(path), mount);
        }
    }
}
