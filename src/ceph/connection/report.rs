//! Reads the JSON that the monitors print, which is not always JSON.

use serde::de::DeserializeOwned;

/// Ceph prints a number that is not finite as a bare `inf` or `nan`, and a name as the bytes that it was given.
pub(in crate::ceph) fn parse<T: DeserializeOwned>(reply: &[u8]) -> serde_json::Result<T> {
    let (mut mended, mut is_quoted) = (String::with_capacity(reply.len()), false);
    for piece in String::from_utf8_lossy(reply).split_inclusive('"') {
        if is_quoted {
            mended.push_str(piece);
        } else {
            mended.push_str(
                &["-inf", "inf", "-nan", "nan"].iter().fold(piece.to_owned(), |text, word| text.replace(word, "null")),
            );
        }
        let backslashes = piece.chars().rev().skip(1).take_while(|&c| c == '\\').count();
        is_quoted ^= backslashes % 2 == 0;
    }
    serde_json::from_str(&mended)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn bare_words_and_stray_bytes_break_nothing_and_names_stay_as_they_are() {
        let reply = b"[{\"score\":inf,\"pool\":\"inf \\\" nan\\\\\",\"info\":[-nan, -inf,1.5],\"snap\":\"\xff\"}]";
        let expected = json!([{"score": null, "pool": "inf \" nan\\", "info": [null, null, 1.5], "snap": "\u{fffd}"}]);
        assert_eq!(parse::<Value>(reply).unwrap(), expected);
    }
}
