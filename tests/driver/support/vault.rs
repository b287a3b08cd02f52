//! Gives each test its own KV store in the real Vault server that `scripts/test --all` starts.

use std::fs;

use serde_json::{Value, json};

use super::{Lab, shell, skip};

pub struct Vault {
    pub address: String,
    pub mount: String,
    /// The CA certificate of the server, in PEM format.
    pub authority: String,
}

impl Vault {
    /// Creates a KV store for the lab, and adds Vault's root token and CA to the lab's credentials. Without Vault, this
    /// marks the test as skipped and returns `None`.
    pub fn for_lab(lab: &Lab) -> Option<Self> {
        let dir = super::ceph::lab_dir().join("vault");
        let Ok(address) = fs::read_to_string(dir.join("address")) else {
            skip("it needs --all, for Vault");
            return None;
        };
        let authority = fs::read_to_string(dir.join("vault-ca.pem")).unwrap();
        let vault = Self { address: address.trim().to_owned(), mount: lab.instance.clone(), authority };
        vault.send("POST", &format!("sys/mounts/{}", vault.mount), &json!({"type": "kv-v2"}));
        fs::write(lab.path("credentials/east/vaultToken"), "root\n").unwrap();
        fs::write(lab.path("credentials/east/vault-ca"), &vault.authority).unwrap();
        super::eventually("the store is ready", || {
            vault.send("GET", &format!("{}/config", vault.mount), &json!({}))["data"].is_object()
        });
        Some(vault)
    }

    /// Returns a KMS config entry of the type `kind` that leads to this store.
    pub fn entry(&self, kind: &str) -> Value {
        json!({"encryptionKMSType": kind, "vaultAddress": self.address, "vaultBackendPath": self.mount, "vaultCAFromSecret": "vault-ca", "vaultTLSServerName": "localhost"})
    }

    /// Returns a KMS config entry for the Vault port that requires a client certificate, and adds that certificate to
    /// the lab's credentials.
    pub fn mutual_entry(&self, lab: &Lab) -> Value {
        for name in ["mutual.crt", "mutual.key"] {
            fs::copy(super::ceph::lab_dir().join("vault").join(name), lab.path("credentials/east").join(name)).unwrap();
        }
        let mut entry = self.entry("vault");
        entry["vaultAddress"] = self.address.replace(":8200", ":8300").into();
        entry["vaultCAFromSecret"] = "mutual.crt".into();
        entry["vaultClientCertFromSecret"] = "mutual.crt".into();
        entry["vaultClientCertKeyFromSecret"] = "mutual.key".into();
        entry
    }

    pub fn send(&self, method: &str, path: &str, body: &Value) -> Value {
        let reply = shell(&format!(
            "curl -sSk --noproxy '*' -X {method} -H 'X-Vault-Token: root' -d '{body}' '{}/v1/{path}'",
            self.address
        ));
        serde_json::from_str(&reply).unwrap_or_default()
    }

    /// Returns the names of the keys in the store.
    pub fn names(&self) -> Vec<String> {
        serde_json::from_value(
            self.send("LIST", &format!("{}/metadata", self.mount), &json!({}))["data"]["keys"].take(),
        )
        .unwrap_or_default()
    }

    pub fn passphrase(&self, name: &str) -> String {
        let reply = self.send("GET", &format!("{}/data/{name}", self.mount), &json!({}));
        reply["data"]["data"]["data"]["passphrase"].as_str().unwrap_or_else(|| panic!("{name}: {reply}")).to_owned()
    }
}
