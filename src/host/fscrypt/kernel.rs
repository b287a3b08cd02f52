//! A directory's policy, and the keys of its filesystem. The layouts are those of `linux/fscrypt.h`.

use std::fmt;
use std::fs::File;

use secrecy::zeroize::Zeroizing;

use crate::error::{Context, Result, bail};
use crate::host::sys::{FscryptRequest, fscrypt_ioctl};

pub const AES_256_XTS: u8 = 1;
pub const AES_256_CTS: u8 = 4;
const PAD_NAMES_TO_32: u8 = 3;
const POLICY_1: u8 = 0;
const POLICY_2: u8 = 2;
const KEY_PRESENT: u32 = 2;
/// In a key specifier, after its type and a reserved word.
const NAME_AT: usize = 8;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum KeyName {
    /// For a policy of version 1, which ceph-csi made before Linux 5.4.
    Descriptor([u8; 8]),
    /// The kernel derives it from the key.
    Identifier([u8; 16]),
}

impl KeyName {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Descriptor(bytes) => bytes,
            Self::Identifier(bytes) => bytes,
        }
    }

    /// An argument that starts with its specifier.
    fn argument(&self) -> Zeroizing<[u8; FscryptRequest::BYTES]> {
        let mut bytes = Zeroizing::new([0; FscryptRequest::BYTES]);
        bytes[..4].copy_from_slice(&(if matches!(self, Self::Descriptor(_)) { 1_u32 } else { 2 }).to_ne_bytes());
        bytes[NAME_AT..][..self.bytes().len()].copy_from_slice(self.bytes());
        bytes
    }
}

impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.bytes()))
    }
}

fn field<const N: usize>(bytes: &[u8; FscryptRequest::BYTES], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

/// `None` if it is not encrypted.
pub fn policy_of(directory: &File) -> Result<Option<KeyName>> {
    const POLICY_AT: usize = 8;
    let mut bytes = [0; FscryptRequest::BYTES];
    bytes[..POLICY_AT].copy_from_slice(&24_u64.to_ne_bytes());
    match fscrypt_ioctl(directory, FscryptRequest::GetPolicy, &mut bytes) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENODATA | libc::EOPNOTSUPP | libc::ENOTTY)) => Ok(None),
        read => read.context("read a directory's encryption policy").map(|()| match bytes[POLICY_AT] {
            POLICY_1 => Some(KeyName::Descriptor(field(&bytes, POLICY_AT + 4))),
            _ => Some(KeyName::Identifier(field(&bytes, POLICY_AT + 8))),
        }),
    }
}

/// Of version 2, on an empty directory.
pub fn set_policy(directory: &File, key: &KeyName) -> Result<()> {
    let mut bytes = [0; FscryptRequest::BYTES];
    bytes[..4].copy_from_slice(&[POLICY_2, AES_256_XTS, AES_256_CTS, PAD_NAMES_TO_32]);
    bytes[8..][..key.bytes().len()].copy_from_slice(key.bytes());
    fscrypt_ioctl(directory, FscryptRequest::SetPolicy, &mut bytes).context("encrypt a directory")
}

/// Returns the name that the filesystem knows it by.
pub fn add_key(root: &File, expected: Option<&KeyName>, key: &[u8]) -> Result<KeyName> {
    const SIZE_AT: usize = 40;
    const KEY_AT: usize = 80;
    let name = expected.copied().unwrap_or(KeyName::Identifier([0; 16]));
    let mut bytes = name.argument();
    let Some(room) = bytes.get_mut(KEY_AT..KEY_AT + key.len()) else {
        bail!(Precondition, "fscrypt's key is too long")
    };
    room.copy_from_slice(key);
    bytes[SIZE_AT..][..4].copy_from_slice(&(key.len() as u32).to_ne_bytes());
    match fscrypt_ioctl(root, FscryptRequest::AddKey, &mut bytes) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOTTY)) => {
            bail!(Precondition, "fscrypt needs Linux 5.4 with CONFIG_FS_ENCRYPTION, and ext4 with the feature encrypt")
        }
        added => added.context("give the filesystem its key")?,
    }
    Ok(if matches!(name, KeyName::Descriptor(_)) { name } else { KeyName::Identifier(field(&bytes, NAME_AT)) })
}

pub fn has_key(file: &File, name: &KeyName) -> Result<bool> {
    const STATUS_AT: usize = 64;
    let mut bytes = name.argument();
    fscrypt_ioctl(file, FscryptRequest::KeyStatus, &mut bytes).context("ask the filesystem for its key")?;
    Ok(u32::from_ne_bytes(field(&bytes, STATUS_AT)) == KEY_PRESENT)
}
