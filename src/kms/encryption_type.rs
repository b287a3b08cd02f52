//! The two ways in which a volume can be encrypted.

use serde::{Deserialize, Serialize};

/// The type of a volume's encryption, which is stored as the boolean field `fscrypt` of the record's `encryption`.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(from = "bool", into = "bool")]
pub enum EncryptionType {
    /// dm-crypt encrypts the whole device, and the image starts with a LUKS header.
    #[default]
    Luks,
    /// The filesystem encrypts one directory, and the image has no LUKS header.
    Fscrypt,
}

impl EncryptionType {
    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl From<bool> for EncryptionType {
    fn from(is_fscrypt: bool) -> Self {
        if is_fscrypt { Self::Fscrypt } else { Self::Luks }
    }
}

impl From<EncryptionType> for bool {
    fn from(kind: EncryptionType) -> Self {
        kind == EncryptionType::Fscrypt
    }
}
