//! Reads small text files however an editor or a shell saved them.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

const MAX_MIB: u64 = 4;

/// `None` if the file does not exist.
pub fn read(path: &Path) -> io::Result<Option<String>> {
    read_up_to(path, MAX_MIB)
}

pub fn read_up_to(path: &Path, max_mib: u64) -> io::Result<Option<String>> {
    let file = match File::open(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let mut bytes = Vec::new();
    let limit = max_mib << 20;
    if file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("the file is larger than {max_mib} MiB")));
    }
    let text = decode(&bytes)
        .ok_or_else(|| io::Error::other("the file is neither UTF-8 nor UTF-16 text; save it as UTF-8"))?;
    Ok(Some(text))
}

/// Drops byte order marks, line ends and other padding around the content.
pub fn trim(text: &str) -> &str {
    text.trim_matches(is_padding)
}

pub fn is_padding(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\0' | '\x1a')
}

pub(super) fn decode(bytes: &[u8]) -> Option<String> {
    match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => decode_utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, 1..=0x7f, ..] => decode_utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().map(|&pair| unit(pair))).map(Result::ok).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utf16_reads_like_utf8() {
        for text in ["\u{feff}[1]\r\n", "[1]"] {
            for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<u8> = text.encode_utf16().flat_map(unit).collect();
                assert_eq!(trim(&decode(&bytes).unwrap()), "[1]");
            }
        }
        assert_eq!(decode(b"caf\xe9"), None);
    }
}
