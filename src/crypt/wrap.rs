//! A passphrase under a master passphrase, in ceph-csi's form: AES-256-GCM with a key from scrypt.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use crate::error::{Result, error};
use crate::host::with_key_memory;

const COST_LOG2: u8 = 15;
const BLOCK_FACTOR: u32 = 8;
const MEMORY_BYTES: u64 = (128 * BLOCK_FACTOR as u64) << COST_LOG2;

/// Both in base64.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Wrapped {
    dek: String,
    nonce: String,
}

impl Wrapped {
    pub(super) fn seal(master: &SecretString, salt: &str, passphrase: &SecretString) -> Result<Self> {
        let (nonce, mut bytes) = (super::random()?, Zeroizing::new(passphrase.expose_secret().as_bytes().to_vec()));
        let seal = |key: LessSafeKey| {
            key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut *bytes).ok()
        };
        derive(master, salt).and_then(seal).ok_or_else(|| error!(Internal, "cannot wrap a key"))?;
        Ok(Self { dek: STANDARD.encode(&*bytes), nonce: STANDARD.encode(nonce) })
    }

    pub(super) fn open(&self, master: &SecretString, salt: &str) -> Result<SecretString> {
        let open = || {
            let nonce = Nonce::try_assume_unique_for_key(&STANDARD.decode(&self.nonce).ok()?).ok()?;
            let mut bytes = Zeroizing::new(STANDARD.decode(&self.dek).ok()?);
            Some(
                str::from_utf8(derive(master, salt)?.open_in_place(nonce, Aad::empty(), &mut bytes).ok()?).ok()?.into(),
            )
        };
        open().ok_or_else(|| error!(Precondition, "encryptionPassphrase does not unwrap the volume's key; it must be the one that the volume was made with"))
    }
}

fn derive(master: &SecretString, salt: &str) -> Option<LessSafeKey> {
    let (cost, mut key) = (scrypt::Params::new(COST_LOG2, BLOCK_FACTOR, 1).ok()?, Zeroizing::new([0; 32]));
    with_key_memory(MEMORY_BYTES, || {
        scrypt::scrypt(master.expose_secret().as_bytes(), salt.as_bytes(), &cost, &mut *key)
    })
    .ok()?;
    UnboundKey::new(&AES_256_GCM, &*key).ok().map(LessSafeKey::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_ceph_csi_wrapped_opens() {
        let dek = "haf3CbxdhrEcVWKdvMprbqpqAwLHYjz/Z0zabS4szS53/nKoOLN7MzeB4kw=".to_owned();
        let handle = "0001-0004-east-0000000000000001-3940f960-b749-4ec5-a99a-f8216dea7fd3";
        let opened =
            Wrapped { dek, nonce: "yI0PpPFDuQr6ve9f".to_owned() }.open(&"correct horse battery\n".into(), handle);
        assert_eq!(opened.unwrap().expose_secret().len(), 28);
    }

    #[test]
    fn only_the_same_master_and_salt_unwrap() {
        let wrapped = Wrapped::seal(&"master".into(), "salt", &"inner".into()).unwrap();
        assert_eq!(wrapped.open(&"master".into(), "salt").unwrap().expose_secret(), "inner");
        assert!(wrapped.open(&"master\n".into(), "salt").is_err() && wrapped.open(&"master".into(), "other").is_err());
    }
}
