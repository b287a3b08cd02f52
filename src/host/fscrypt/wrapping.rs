//! One key under another: AES-256-CTR and then HMAC-SHA256, with both keys from HKDF-SHA256.

use aes::Aes256;
use aes::cipher::{KeyIvInit, StreamCipher};
use ctr::Ctr128BE;
use prost::Message;
use ring::{hkdf, hmac};
use secrecy::zeroize::Zeroizing;

use crate::error::{Result, error};
use crate::host::random;

pub type Secret = Zeroizing<Vec<u8>>;

#[derive(Message)]
pub struct WrappedKey {
    #[prost(bytes = "vec", tag = "1")]
    iv: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    ciphertext: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    mac: Vec<u8>,
}

struct BothKeys;

impl hkdf::KeyType for BothKeys {
    fn len(&self) -> usize {
        64
    }
}

fn stretch(key: &[u8], iv: &[u8]) -> Option<(Ctr128BE<Aes256>, hmac::Key)> {
    let mut both = Zeroizing::new([0; 64]);
    hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(key).expand(&[], BothKeys).ok()?.fill(&mut *both).ok()?;
    let (for_cipher, for_mac) = both.split_at(32);
    Some((Ctr128BE::new_from_slices(for_cipher, iv).ok()?, hmac::Key::new(hmac::HMAC_SHA256, for_mac)))
}

pub fn wrap(key: &[u8], secret: &[u8]) -> Result<WrappedKey> {
    let (iv, mut ciphertext) = (random::<16>()?.to_vec(), secret.to_vec());
    let (mut cipher, mac_key) = stretch(key, &iv).ok_or_else(|| error!(Internal, "cannot wrap a key"))?;
    cipher.apply_keystream(&mut ciphertext);
    let mac = hmac::sign(&mac_key, &[&iv[..], &ciphertext].concat()).as_ref().to_vec();
    Ok(WrappedKey { iv, ciphertext, mac })
}

/// `None` if it was wrapped with another key.
pub fn unwrap(key: &[u8], WrappedKey { iv, ciphertext, mac }: &WrappedKey) -> Option<Secret> {
    let ((mut cipher, mac_key), mut secret) = (stretch(key, iv)?, Zeroizing::new(ciphertext.clone()));
    hmac::verify(&mac_key, &[&iv[..], ciphertext].concat(), mac).ok()?;
    cipher.apply_keystream(&mut secret);
    Some(secret)
}
