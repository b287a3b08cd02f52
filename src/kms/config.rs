//! ceph-csi's KMS config: a file of entries by ID, or else a ConfigMap with one for each key.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use serde_json::{Map, Value};

use crate::config::text;
use crate::error::{Result, bail, error};
use crate::kubernetes;

/// It needs no entry.
pub const DEFAULT_KMS: &str = "default";

/// The names that Rook and others write, with the ones that they stand for.
const ALIASES: [(&str, &str); 12] = [
    ("KMS_PROVIDER", "encryptionKMSType"),
    ("VAULT_ADDR", "vaultAddress"),
    ("VAULT_BACKEND", "vaultBackend"),
    ("VAULT_BACKEND_PATH", "vaultBackendPath"),
    ("VAULT_DESTROY_KEYS", "vaultDestroyKeys"),
    ("VAULT_CACERT", "vaultCAFromSecret"),
    ("VAULT_TLS_SERVER_NAME", "vaultTLSServerName"),
    ("VAULT_CLIENT_CERT", "vaultClientCertFromSecret"),
    ("VAULT_CLIENT_KEY", "vaultClientCertKeyFromSecret"),
    ("VAULT_AUTH_NAMESPACE", "vaultAuthNamespace"),
    ("VAULT_NAMESPACE", "vaultNamespace"),
    ("VAULT_SKIP_VERIFY", "vaultSkipVerify"),
];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Login {
    OwnAccount,
    TenantToken,
    TenantAccount,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ProviderKind {
    Passphrase,
    Metadata,
    Vault(Login),
    Kmip,
    Aws,
    AwsSts,
    Azure,
    Ibm,
}

const PROVIDERS: [(&str, ProviderKind); 10] = [
    ("default", ProviderKind::Passphrase),
    ("metadata", ProviderKind::Metadata),
    ("vault", ProviderKind::Vault(Login::OwnAccount)),
    ("vaulttokens", ProviderKind::Vault(Login::TenantToken)),
    ("vaulttenantsa", ProviderKind::Vault(Login::TenantAccount)),
    ("kmip", ProviderKind::Kmip),
    ("aws-metadata", ProviderKind::Aws),
    ("aws-sts-metadata", ProviderKind::AwsSts),
    ("azure-kv", ProviderKind::Azure),
    ("ibmkeyprotect", ProviderKind::Ibm),
];

#[derive(Debug)]
pub struct Entry {
    pub kind: ProviderKind,
    values: BTreeMap<String, String>,
    tenants: Value,
}

/// Is read on every use.
pub struct KmsConfig(pub PathBuf);

impl KmsConfig {
    /// Fails unless the ID names a provider that the driver has.
    pub fn check(&self, id: &str) -> Result<()> {
        self.entry(id).map(drop).map_err(|error| error.about(format_args!("KMS {id:?}")))
    }

    /// Whether its keys are outside the image.
    pub fn is_store(&self, id: &str) -> bool {
        self.entry(id).is_ok_and(|entry| matches!(entry.kind, ProviderKind::Vault(_) | ProviderKind::Azure))
    }

    /// The name of the Secret that an entry logs in with, if it is not Vault's.
    pub fn secret_named_by(entry: &Value) -> Option<String> {
        Entry::parse(entry).ok()?.secret_name().map(str::to_owned)
    }

    /// Those of the file that can be read.
    pub(super) fn entries(&self) -> Vec<Entry> {
        let all = text::read(&self.0).ok().flatten().and_then(|text| parse(&text).ok()).unwrap_or_default();
        all.values().filter_map(|object| Entry::parse(object).ok()).collect()
    }

    pub fn has_section_for(&self, id: &str, tenant: &str) -> Result<bool> {
        let entry = self.entry(id)?;
        let is_for_tenants = matches!(entry.kind, ProviderKind::Vault(login) if login != Login::OwnAccount);
        Ok(is_for_tenants && entry.tenants[tenant].is_object())
    }

    pub(super) fn entry(&self, id: &str) -> Result<Entry> {
        if id == DEFAULT_KMS {
            return Ok(Entry { kind: ProviderKind::Passphrase, values: BTreeMap::new(), tenants: Value::Null });
        }
        let path = self.0.display();
        let (found, place) = match text::read(&self.0)
            .map_err(|cause| error!(Unavailable, "cannot read {path}: {cause}"))?
        {
            Some(text) => (parse(&text).map_err(|fault| fault.about(&path))?.remove(id), path.to_string()),
            None if kubernetes::is_in_pod() => {
                let name = env::var("KMS_CONFIGMAP_NAME").unwrap_or_else(|_| "csi-kms-connection-details".to_owned());
                let text =
                    kubernetes::config_map(&kubernetes::own_namespace()?, &name)?.and_then(|mut map| map.remove(id));
                (
                    text.map(|text| parse(&text)).transpose()?.map(Value::Object),
                    format!("{path} or the ConfigMap {name}"),
                )
            }
            None => bail!(Precondition, "{path} does not exist; give the KMS config with --kms-config"),
        };
        Entry::parse(&found.ok_or_else(|| error!(Precondition, "it is not in {place}"))?)
    }
}

fn parse(text: &str) -> Result<Map<String, Value>> {
    let text = Some(text::trim(text)).filter(|text| !text.is_empty()).unwrap_or("{}");
    serde_json::from_str(text).map_err(|cause| error!(Unavailable, "it is not a JSON object of KMS entries: {cause}"))
}

fn settings(object: &Value) -> impl Iterator<Item = (String, String)> {
    object.as_object().into_iter().flatten().filter_map(|(key, value)| {
        let key = ALIASES.iter().find(|(alias, _)| alias == key).map_or(key.as_str(), |(_, name)| name);
        match value {
            Value::String(text) => Some((key.to_owned(), text.trim().to_owned())),
            Value::Bool(_) | Value::Number(_) => Some((key.to_owned(), value.to_string())),
            _ => None,
        }
    })
}

impl Entry {
    pub fn parse(object: &Value) -> Result<Self> {
        let values: BTreeMap<_, _> = settings(object).collect();
        let name = values
            .get("encryptionKMSType")
            .ok_or_else(|| error!(Precondition, "its entry has no encryptionKMSType"))?;
        let Some((_, kind)) = PROVIDERS.into_iter().find(|(known, _)| known == name) else {
            bail!(
                Precondition,
                "there is no provider {name:?}; choose from {}",
                PROVIDERS.map(|(name, _)| name).join(", ")
            )
        };
        Ok(Self { kind, values, tenants: object["tenants"].clone() })
    }

    /// An empty value counts as none.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn require(&self, key: &str) -> Result<&str> {
        self.get(key).ok_or_else(|| error!(Precondition, "its entry has no {key}"))
    }

    pub fn secret_name(&self) -> Option<&str> {
        let (key, default) = match self.kind {
            ProviderKind::Kmip => ("KMIP_SECRET_NAME", "ceph-csi-kmip-credentials"),
            ProviderKind::Aws => ("KMS_SECRET_NAME", "ceph-csi-aws-credentials"),
            ProviderKind::AwsSts => ("secretName", "ceph-csi-aws-credentials"),
            ProviderKind::Azure => ("AZURE_CERT_SECRET_NAME", "ceph-csi-azure-credentials"),
            ProviderKind::Ibm => ("IBM_KP_SECRET_NAME", "ceph-csi-kp-credentials"),
            ProviderKind::Passphrase | ProviderKind::Metadata | ProviderKind::Vault(_) => return None,
        };
        Some(self.get(key).unwrap_or(default))
    }

    pub fn switch(&self, key: &str) -> Result<Option<bool>> {
        let parse = |text: &str| match text.to_ascii_lowercase().as_str() {
            "1" | "t" | "true" => Ok(true),
            "0" | "f" | "false" => Ok(false),
            _ => bail!(Precondition, "{key} is neither true nor false"),
        };
        self.get(key).map(parse).transpose()
    }

    pub fn apply_section_of(&mut self, tenant: &str) {
        self.values.extend(settings(&self.tenants[tenant]));
    }

    /// Takes what the tenant may set in a ConfigMap of its own. Says whether that has changed the server.
    pub fn apply_wishes_of(&mut self, tenant: &str) -> Result<bool> {
        const OPEN_TO_TENANTS: [&str; 12] = [
            "vaultAddress",
            "vaultBackend",
            "vaultBackendPath",
            "vaultAuthNamespace",
            "vaultNamespace",
            "vaultDestroyKeys",
            "vaultTLSServerName",
            "vaultCAFromSecret",
            "vaultCAVerify",
            "tenantSAName",
            "vaultAuthPath",
            "vaultRole",
        ];
        let own = kubernetes::config_map(tenant, self.get("tenantConfigName").unwrap_or("ceph-csi-kms-config"))?;
        let server = |entry: &Self| entry.get("vaultAddress").map(|it| it.trim().trim_end_matches('/').to_owned());
        let before = server(self);
        self.values.extend(own.into_iter().flatten().filter(|(key, _)| OPEN_TO_TENANTS.contains(&key.as_str())));
        Ok(server(self) != before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(bytes: &[u8]) -> Result<Entry> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        KmsConfig(file.path().to_owned()).entry("k")
    }

    #[test]
    fn both_spellings_read_however_the_file_was_saved() {
        let text = "\u{feff}{\"k\": {\"KMS_PROVIDER\": \"vaulttokens\", \"VAULT_ADDR\": \"http://v \", \"vaultCAVerify\": false}}\r\n";
        for bytes in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
            let found = entry(&bytes).unwrap();
            assert_eq!(found.kind, ProviderKind::Vault(Login::TenantToken));
            assert_eq!((found.get("vaultAddress"), found.switch("vaultCAVerify")), (Some("http://v"), Ok(Some(false))));
        }
    }

    #[test]
    fn a_number_without_quotes_is_not_passed_over() {
        let found = entry(br#"{"k": {"encryptionKMSType": "vault", "vaultBackendPath": 2024}}"#).unwrap();
        assert_eq!(found.get("vaultBackendPath"), Some("2024"));
    }

    #[test]
    fn what_cannot_be_served_is_named() {
        for (text, words) in [
            (r#"{"k": {"KMS_PROVIDER": "gcp"}}"#, "\"gcp\""),
            ("", "not in"),
            ("[]", "JSON"),
            (r#"{"k": 1}"#, "encryptionKMSType"),
        ] {
            assert!(entry(text.as_bytes()).unwrap_err().message.contains(words), "{text}");
        }
    }
}
