//! The one hash behind image names, tokens and labels.

use sha2::{Digest, Sha256};

/// The first `N` bytes of SHA-256 over `parts`, joined by NUL bytes.
pub fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    const { assert!(N <= 32) };
    let full = Sha256::digest(parts.join(&0));
    std::array::from_fn(|index| full[index])
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
