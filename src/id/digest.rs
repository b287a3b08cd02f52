//! The hash function from which image names, tokens and labels are derived.

use sha2::{Digest, Sha256};

/// Returns the first `N` bytes of the SHA-256 hash of `parts`, which are joined with NUL bytes.
pub fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    const { assert!(N <= 32) };
    let full = Sha256::digest(parts.join(&0));
    std::array::from_fn(|index| full[index])
}

/// Returns whether `text` consists of exactly this number of lowercase hexadecimal digits.
pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
