//! The parameters of encryption.

use super::{Strings, boolean, read, read_unless_empty};
use crate::crypt::DEFAULT_KMS;
use crate::error::{Result, bail, ensure};
use crate::host::luks::Cipher;

pub const KEYS: [&str; 7] = [
    "encrypted",
    "encryptionType",
    "encryptionKMSID",
    "encryptionCipher",
    "encryptionKeySize",
    "encryptionSectorSize",
    "integrityMode",
];

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct EncryptionOptions {
    pub kms: String,
    pub cipher: Cipher,
}

/// `None` unless `encrypted` is true.
pub fn parse(strings: &Strings) -> Result<Option<EncryptionOptions>> {
    if read_unless_empty(strings, "encrypted", boolean)? != Some(true) {
        return Ok(None);
    }
    read(strings, "encryptionType", |text| match text {
        "block" => Ok(()),
        "file" => bail!(Invalid, "file encryption (fscrypt) is not supported; use block"),
        _ => bail!(Invalid, "{text:?} is not block"),
    })?;
    read_unless_empty(strings, "integrityMode", |_| -> Result<()> { bail!(Invalid, "dm-integrity is not supported") })?;
    let one_of = |key, choices: &[&'static str]| {
        let chosen = read_unless_empty(strings, key, |text| match choices.iter().find(|choice| **choice == text) {
            Some(choice) => Ok(*choice),
            None => bail!(Invalid, "{text:?} is not supported; choose from {}", choices.join(", ")),
        });
        chosen.map(|chosen| chosen.unwrap_or(choices[0]))
    };
    Ok(Some(EncryptionOptions {
        kms: read_unless_empty(strings, "encryptionKMSID", |text| Ok(text.to_owned()))?
            .unwrap_or_else(|| DEFAULT_KMS.to_owned()),
        cipher: Cipher {
            name: one_of("encryptionCipher", &["aes-xts-plain64", "serpent-xts-plain64"])?,
            key_bits: one_of("encryptionKeySize", &["512", "256"])?,
            sector_bytes: one_of("encryptionSectorSize", &["512", "1024", "2048", "4096"])?,
        },
    }))
}

/// A class that says how to encrypt, and not whether to, must not give volumes in the clear.
pub fn parse_for_class(strings: &Strings) -> Result<Option<EncryptionOptions>> {
    read(strings, "encrypted", boolean)?;
    let mut given = KEYS.into_iter().filter(|key| strings.get(*key).is_some_and(|value| !value.trim().is_empty()));
    if let Some(first) = given.next() {
        ensure!(
            first == "encrypted",
            Invalid,
            "parameter {first} needs parameter encrypted; set that to true or false"
        );
    }
    parse(strings)
}
