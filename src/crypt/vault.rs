//! Passphrases in one of Vault's key-value stores, where ceph-csi puts them.

use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use ureq::http::Method;

use super::config::{Entry, Login};
use super::{Encryption, SecretLookup, known_tenant};
use crate::error::{Result, bail, ensure, error};
use crate::https::{Client, Tls};
use crate::kubernetes;
use crate::progress::step;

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
}

impl Vault {
    pub(super) fn connect(
        mut entry: Entry,
        login: Login,
        encryption: &Encryption,
        secrets: SecretLookup<'_>,
    ) -> Result<Self> {
        step("logging in to Vault");
        let tenant = &encryption.tenant;
        // Where a tenant can be asked, it says where its keys are, and must never get the operator's token.
        let given = if login == Login::OwnAccount || !kubernetes::is_in_pod() { secrets("vaultToken")? } else { None };
        if login != Login::OwnAccount && !encryption.skips_tenants {
            entry.apply_section_of(tenant);
        }
        let tenant = (login != Login::OwnAccount && given.is_none()).then(|| known_tenant(tenant)).transpose()?;
        tenant.map(|tenant| entry.apply_wishes_of(tenant)).transpose()?;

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
        };
        vault.token = match (given, tenant) {
            (Some(token), _) => token,
            (None, None) => vault
                .log_in(&entry, &kubernetes::own_token().map_err(|error| error.about("no vaultToken is given"))?)?,
            (None, Some(tenant)) if login == Login::TenantAccount => vault.log_in(
                &entry,
                &kubernetes::token_of(tenant, entry.get("tenantSAName").unwrap_or("ceph-csi-vault-sa"))?,
            )?,
            (None, Some(tenant)) => {
                let name = entry.get("tenantTokenName").unwrap_or("ceph-csi-kms-token");
                kubernetes::secret(tenant, name, "token")?
                    .ok_or_else(|| error!(Precondition, "the Secret {tenant}/{name} does not exist"))?
            }
        };
        if !matches!(entry.get("vaultBackend"), Some("kv" | "kv-v2")) {
            let mount = vault.send(Method::GET, &["sys/internal/ui/mounts", &vault.mount], None)?;
            vault.is_versioned = mount["data"]["options"]["version"] == "2";
        }
        Ok(vault)
    }

    fn log_in(&mut self, entry: &Entry, account_token: &SecretString) -> Result<SecretString> {
        let path = entry.get("vaultAuthPath").unwrap_or("kubernetes").trim_matches('/');
        let mount = path.split_once("auth/").map_or(path, |(_, rest)| rest).trim_end_matches("/login");
        let body =
            json!({"role": entry.get("vaultRole").unwrap_or("csi-kubernetes"), "jwt": account_token.expose_secret()});
        let namespace = entry.get("vaultAuthNamespace").unwrap_or(&self.namespace).to_owned();
        let reply = self.send_in(&namespace, Method::POST, &["auth", mount, "login"], Some(&body))?;
        self.login_namespace = Some(namespace);
        reply["auth"]["client_token"]
            .as_str()
            .map(Into::into)
            .ok_or_else(|| error!(Precondition, "Vault's login gave no token"))
    }

    pub fn get(&self, name: &str) -> Result<Option<SecretString>> {
        step("reading a key from Vault");
        let reply = self.send(Method::GET, &self.path("data", name), None)?;
        let stored = if self.is_versioned { &reply["data"]["data"] } else { &reply["data"] };
        match stored["data"]["passphrase"].as_str() {
            None if !stored.is_null() => {
                bail!(Precondition, "Vault's secret {name} holds no passphrase; is vaultBackend right?")
            }
            passphrase => Ok(passphrase.map(Into::into)),
        }
    }

    /// Reads it back, since a volume whose key cannot be read would be lost.
    pub fn put(&self, name: &str, passphrase: &SecretString) -> Result<()> {
        step("writing a key to Vault");
        let stored = json!({"data": {"passphrase": passphrase.expose_secret()}});
        let body = if self.is_versioned { json!({"data": stored}) } else { stored };
        self.send(Method::POST, &self.path("data", name), Some(&body))?;
        crate::fail_point::passed();
        match self.get(name)? {
            Some(found) if found.expose_secret() == passphrase.expose_secret() => Ok(()),
            _ => bail!(Unavailable, "Vault does not return the key {name} that it was just given"),
        }
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        step("removing a key from Vault");
        self.send(Method::DELETE, &self.path(if self.destroys { "metadata" } else { "data" }, name), None)?;
        crate::fail_point::passed();
        Ok(())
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

fn escape(part: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    part.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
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
    Client::new(entry.get("vaultAddress").ok_or_else(|| error!(Precondition, "its entry has no vaultAddress"))?, &tls)
}
