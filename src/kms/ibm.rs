//! Wraps passphrases with a root key in IBM Key Protect. Each ciphertext is bound to the name of the volume's key.

use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use ureq::http::Method;

use super::config::KmsEntry;
use super::login::{LoginSecret, client_for, log_in, refusal};
use super::provider::Wrapper;
use super::{SecretLookup, WrappedPassphrase};
use crate::error::Result;
use crate::https::{Client, escape};

pub struct KeyProtect {
    client: Client,
    bearer: SecretString,
    instance: String,
    root_key: String,
}

impl KeyProtect {
    pub fn connect(entry: &KmsEntry, secrets: SecretLookup<'_>) -> Result<Self> {
        let secret = LoginSecret::find(entry.secret_name().unwrap_or_default(), None, secrets)?;
        let api_key = secret.text("IBM_KP_SERVICE_API_KEY")?;
        let root_key = secret.name("IBM_KP_CUSTOMER_ROOT_KEY")?;
        let fields = [("grant_type", "urn:ibm:params:oauth:grant-type:apikey"), ("apikey", api_key.expose_secret())];
        let url = entry.get("IBM_KP_TOKEN_URL").unwrap_or("https://iam.cloud.ibm.com/oidc/token");
        Ok(Self {
            client: client_for(entry.get("IBM_KP_BASE_URL").unwrap_or("https://us-south.kms.cloud.ibm.com"))?,
            instance: entry.require("IBM_KP_SERVICE_INSTANCE_ID")?.to_owned(),
            bearer: log_in("IBM's login", url, &fields)?,
            root_key,
        })
    }

    /// Runs an action of the root key with the value `input` in `input_field`, and returns `output_field` of the reply.
    fn act(
        &self,
        action: &str,
        name: &str,
        input_field: &str,
        input: &str,
        output_field: &str,
    ) -> Result<SecretString> {
        let path = format!("/api/v2/keys/{}/actions/{action}", escape(&self.root_key));
        let headers = [("authorization", self.bearer.expose_secret()), ("bluemix-instance", &self.instance)];
        let body = json!({input_field: input, "aad": [name]});
        let (status, reply) = self.client.send(Method::POST, &path, &headers, Some(&body))?;
        if status == 200
            && let Some(output) = reply[output_field].as_str()
        {
            return Ok(output.into());
        }
        let code = reply["resources"][0]["reasons"][0]["code"].as_str().unwrap_or_default();
        Err(refusal("IBM Key Protect", status, code))
    }
}

impl Wrapper for KeyProtect {
    /// The passphrase is sent without further encoding, although the service reads the field as base64.
    fn wrap(&self, name: &str, passphrase: &SecretString) -> Result<WrappedPassphrase> {
        let ciphertext = self.act("wrap", name, "plaintext", passphrase.expose_secret(), "ciphertext")?;
        Ok(WrappedPassphrase::new(ciphertext.expose_secret().as_bytes(), &[]))
    }

    fn unwrap(&self, name: &str, wrapped: &WrappedPassphrase) -> Result<SecretString> {
        let (ciphertext, _) = wrapped.parts()?;
        self.act("unwrap", name, "ciphertext", &String::from_utf8_lossy(&ciphertext), "plaintext")
    }
}
