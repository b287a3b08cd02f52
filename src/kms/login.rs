//! What the providers of clouds and appliances share: the Secret with their login, and the meaning of a refusal.

use std::collections::BTreeMap;

use secrecy::{ExposeSecret, SecretSlice, SecretString};
use serde_json::Value;

use super::{SecretLookup, known_tenant};
use crate::error::{Error, Kind, Result, error};
use crate::https::{Client, Route, Tls};
use crate::kubernetes;

/// In a pod it is a Secret, as with ceph-csi. Elsewhere, the request's secrets and the credentials stand in.
pub enum LoginSecret<'a> {
    Kubernetes { place: String, values: BTreeMap<String, SecretSlice<u8>> },
    Given(SecretLookup<'a>),
}

impl<'a> LoginSecret<'a> {
    /// In the tenant's namespace, or with `None` in the driver's.
    pub fn find(name: &str, tenant: Option<&str>, secrets: SecretLookup<'a>) -> Result<Self> {
        if !kubernetes::is_in_pod() {
            return Ok(Self::Given(secrets));
        }
        let namespace = tenant.map_or_else(kubernetes::own_namespace, |tenant| known_tenant(tenant).map(Into::into))?;
        let place = format!("the Secret {namespace}/{name}");
        let values = kubernetes::secret_bytes(&namespace, name).map_err(|error| error.about(&place))?;
        Ok(Self::Kubernetes { place, values: values.into_iter().map(|(key, value)| (key, value.into())).collect() })
    }

    fn get(&self, key: &str) -> Result<Option<SecretSlice<u8>>> {
        Ok(match self {
            Self::Kubernetes { values, .. } => values.get(key).cloned(),
            Self::Given(lookup) => lookup(key)?.map(|text| text.expose_secret().as_bytes().to_vec().into()),
        })
    }

    pub fn bytes(&self, key: &str) -> Result<SecretSlice<u8>> {
        self.get(key)?.ok_or_else(|| self.lacks(key))
    }

    /// Without the line end that a file gives it.
    pub fn optional_text(&self, key: &str) -> Result<Option<SecretString>> {
        let text = self.get(key)?.map(|bytes| String::from_utf8_lossy(bytes.expose_secret()).trim().into());
        Ok(text.filter(|text: &SecretString| !text.expose_secret().is_empty()))
    }

    pub fn text(&self, key: &str) -> Result<SecretString> {
        self.optional_text(key)?.ok_or_else(|| self.lacks(key))
    }

    /// For a value that only names something.
    pub fn name(&self, key: &str) -> Result<String> {
        self.text(key).map(|text| text.expose_secret().to_owned())
    }

    fn lacks(&self, key: &str) -> Error {
        match self {
            Self::Kubernetes { place, .. } => error!(Precondition, "{place} has no {key}"),
            Self::Given(_) => error!(Precondition, "no {key} is given; add it to the secrets or the credentials"),
        }
    }
}

pub fn client_for(address: &str) -> Result<Client> {
    Client::new(address, &Tls::default(), Route::Proxied)
}

/// `code` is the service's word for the cause. Its longer messages may repeat the request, and are left out.
pub fn refusal(service: &str, status: u16, code: &str) -> Error {
    let kind = match status {
        401 | 403 => Kind::Denied,
        408 | 429 | 500.. => Kind::Unavailable,
        _ => Kind::Precondition,
    };
    Error::new(kind, format!("{service} answered with status {status} {code:.80}").trim_end().to_owned())
}

/// Asks an OAuth server for an access token, and returns the value of the header `authorization`.
pub fn log_in(service: &str, url: &str, fields: &[(&str, &str)]) -> Result<SecretString> {
    let (status, bytes) = client_for(url)?.post_form("", fields)?;
    let reply: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    if let (200, Some(token)) = (status, reply["access_token"].as_str()) {
        return Ok(format!("Bearer {token}").into());
    }
    let error = refusal(service, status, reply["error"].as_str().or(reply["errorCode"].as_str()).unwrap_or_default());
    Err(if status == 400 { error.with_kind(Kind::Denied) } else { error })
}
