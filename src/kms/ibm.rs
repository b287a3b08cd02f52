//! IBM Key Protect, which wraps a passphrase under a root key and binds it to its name.

use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use ureq::http::Method;

use super::config::Entry;
use super::login::{LoginSecret, client_for, log_in, refusal};
use super::provider::Wrapper;
use super::{SecretLookup, Wrapped};
use crate::error::Result;
use crate::https::{Client, escape};

pub struct KeyProtect {
    client: Client,
    bearer: SecretString,
    instance: String,
    root_key: String,
}

impl KeyProtect {
    pub fn connect(entry: &Entry, secrets: SecretLookup<'_>) -> Result<Self> {
        let secret = LoginSecret::find(entry.secret_name().unwrap_or_default(), None, secrets)?;
        let (api_key, root_key) = (secret.text("IBM_KP_SERVICE_API_KEY")?, secret.name("IBM_KP_CUSTOMER_ROOT_KEY")?);
        let fields = [("grant_type", "urn:ibm:params:oauth:grant-type:apikey"), ("apikey", api_key.expose_secret())];
        let url = entry.get("IBM_KP_TOKEN_URL").unwrap_or("https://iam.cloud.ibm.com/oidc/token");
        Ok(Self {
            client: client_for(entry.get("IBM_KP_BASE_URL").unwrap_or("https://us-south.kms.cloud.ibm.com"))?,
            instance: entry.require("IBM_KP_SERVICE_INSTANCE_ID")?.to_owned(),
            bearer: log_in("IBM's login", url, &fields)?,
            root_key,
        })
    }

    /// Sends one field, and returns the answer's other.
    fn act(&self, action: &str, name: &str, (given, text): (&str, &str), wanted: &str) -> Result<SecretString> {
        let path = format!("/api/v2/keys/{}/actions/{action}", escape(&self.root_key));
        let headers = [("authorization", self.bearer.expose_secret()), ("bluemix-instance", &self.instance)];
        let (status, reply) =
            self.client.send(Method::POST, &path, &headers, Some(&json!({given: text, "aad": [name]})))?;
        let code = reply["resources"][0]["reasons"][0]["code"].as_str().unwrap_or_default();
        reply[wanted]
            .as_str()
            .filter(|_| status == 200)
            .map(Into::into)
            .ok_or_else(|| refusal("IBM Key Protect", status, code))
    }
}

impl Wrapper for KeyProtect {
    /// The passphrase goes as it is, though the service takes it for base64.
    fn wrap(&self, name: &str, passphrase: &SecretString) -> Result<Wrapped> {
        let ciphertext = self.act("wrap", name, ("plaintext", passphrase.expose_secret()), "ciphertext")?;
        Ok(Wrapped::new(ciphertext.expose_secret().as_bytes(), &[]))
    }

    fn unwrap(&self, name: &str, wrapped: &Wrapped) -> Result<SecretString> {
        self.act("unwrap", name, ("ciphertext", &String::from_utf8_lossy(&wrapped.parts()?.0)), "plaintext")
    }
}
