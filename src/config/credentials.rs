//! A Ceph user and its key, from a request's secrets or a mounted directory.

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use secrecy::{ExposeSecret, SecretSlice, SecretString};

use super::text;
use crate::error::{Result, bail, ensure, error};
use crate::id::{ClusterId, digest};

/// Type, creation time and length, which come before the key itself.
const KEY_HEADER_BYTES: usize = 12;

/// The secrets of one request.
#[derive(Clone, Default)]
pub struct Secrets(BTreeMap<String, SecretString>);

impl From<BTreeMap<String, String>> for Secrets {
    fn from(map: BTreeMap<String, String>) -> Self {
        Self(map.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value.into())).collect())
    }
}

impl From<&Credentials> for Secrets {
    fn from(credentials: &Credentials) -> Self {
        Self(
            [("userid".to_owned(), credentials.user.as_str().into()), ("userkey".to_owned(), credentials.key_text())]
                .into(),
        )
    }
}

impl Secrets {
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(&name.to_ascii_lowercase()).map(ExposeSecret::expose_secret)
    }

    /// `None` only if the request makes no attempt to give credentials.
    pub(super) fn credentials(&self) -> Result<Option<Credentials>> {
        if self.0.keys().all(|name| matches!(name.as_str(), "encryptionpassphrase" | "vaulttoken")) {
            return Ok(None);
        }
        let in_tree_key = self.get("key").filter(|key| !key.is_empty());
        let credentials = match (in_tree_key, self.get("userID"), self.get("userKey")) {
            (Some(key), _, _) => Credentials::new(self.get("adminId").unwrap_or("admin"), key),
            (None, Some(user), Some(key)) => Credentials::new(user, key),
            _ => Err(error!(Invalid, "both userID and userKey are needed")),
        };
        credentials.map(Some).map_err(|fault| fault.about("the request's secrets"))
    }
}

#[derive(Clone)]
pub struct Credentials {
    /// Without `client.`.
    pub user: String,
    key: SecretSlice<u8>,
}

impl Credentials {
    /// Neither value goes into a message, since people swap or paste them together.
    fn new(user: &str, key: &str) -> Result<Self> {
        let key = decode_key(text::trim(key))
            .ok_or_else(|| error!(Invalid, "userKey is not a Ceph key; `ceph auth get-key` prints the right form"))?;
        let user = text::trim(user);
        let user = user.strip_prefix("client.").unwrap_or(user);
        let is_name = user.starts_with(|c: char| c.is_ascii_alphanumeric())
            && user.chars().all(|c| c.is_ascii_alphanumeric() || "._-@:".contains(c));
        ensure!(is_name, Invalid, "userID must be a Ceph user name: letters, digits and any of ._-@:");
        Ok(Self { user: user.to_owned(), key })
    }

    pub(super) fn from_directory(root: Option<&Path>, cluster: &ClusterId) -> Result<Self> {
        let Some(root) = root else {
            bail!(
                Unauthenticated,
                "no credentials for clusterID \"{cluster}\"; send userID and userKey as secrets, \
                 or start the driver with --credentials"
            );
        };
        let dir = root.join(cluster.as_str());
        let read = |name| {
            let path = dir.join(name);
            match text::read(&path) {
                Ok(Some(text)) => Ok(SecretString::from(text)),
                Ok(None) => bail!(Unauthenticated, "the request has no secrets, and {} does not exist", path.display()),
                Err(cause) => bail!(Unauthenticated, "cannot read {}: {cause}", path.display()),
            }
        };
        Self::new(read("userID")?.expose_secret(), read("userKey")?.expose_secret())
            .map_err(|fault| error!(Unauthenticated, "{}: {fault}", dir.display()))
    }

    /// The key as the kernel takes it.
    pub fn key_bytes(&self) -> &[u8] {
        self.key.expose_secret()
    }

    /// The key as librados takes it.
    pub fn key_text(&self) -> SecretString {
        STANDARD.encode(self.key_bytes()).into()
    }

    /// Equal for equal credentials, and safe to keep as a cache key.
    pub fn fingerprint(&self) -> [u8; 32] {
        digest(&[self.user.as_bytes(), self.key_bytes()])
    }
}

/// Checks the structure here, because Ceph prints a key that it cannot decode.
fn decode_key(text: &str) -> Option<SecretSlice<u8>> {
    let key = SecretSlice::from(STANDARD.decode(text).ok()?);
    let ([kind, 0, .., low, high], secret) = key.expose_secret().split_first_chunk::<KEY_HEADER_BYTES>()? else {
        return None;
    };
    let well_formed =
        *kind != 0 && secret.len() >= 16 && secret.len() == usize::from(u16::from_le_bytes([*low, *high]));
    well_formed.then_some(key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::strings;

    const KEY: &str = "AQAAAAAAAAAAABAAAAECAwQFBgcICQoLDA0ODw==";

    fn from(pairs: &[(&str, &str)]) -> Result<Option<(String, String)>> {
        let found = Secrets::from(strings(pairs)).credentials()?;
        Ok(found.map(|found| (found.user.clone(), found.key_text().expose_secret().to_owned())))
    }

    #[test]
    fn untidy_secrets_read_like_clean_ones() {
        for pairs in [
            [("userID", "csi"), ("userKey", KEY)],
            [("userId", "\u{feff}client.csi\r\n"), ("userkey", &format!("{KEY}\n"))],
            [("adminId", "csi"), ("key", KEY)],
        ] {
            assert_eq!(from(&pairs), Ok(Some(("csi".to_owned(), KEY.to_owned()))));
        }
        assert_eq!(from(&[]), Ok(None));
        assert_eq!(from(&[("encryptionPassphrase", "x")]), Ok(None));
    }

    #[test]
    fn wrong_secrets_fail_without_showing_the_key() {
        for pairs in [
            [("userID", KEY), ("userKey", "csi")],
            [("userID", KEY), ("userKey", KEY)],
            [("userID", "csi"), ("userKey", &KEY[..32])],
            [("userID", "csi"), ("userKey", &format!("[client.csi]\n\tkey = {KEY}"))],
            [("userID", "csi,ro"), ("userKey", KEY)],
            [("user", "csi"), ("password", KEY)],
        ] {
            assert!(!from(&pairs).unwrap_err().message.contains(&KEY[..20]));
        }
    }
}
