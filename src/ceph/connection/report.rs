//! Parses the JSON that the monitors print, which is not always valid.

use serde::de::DeserializeOwned;

/// Repairs and parses a reply. Ceph prints a number that is not finite as a bare `inf` or `nan`, which becomes `null`
/// here. Ceph also prints names that are not valid UTF-8.
pub(in crate::ceph) fn parse<T: DeserializeOwned>(reply: &[u8]) -> serde_json::Result<T> {
    let mut repaired = String::with_capacity(reply.len());
    let mut is_quoted = false;
    for piece in String::from_utf8_lossy(reply).split_inclusive('"') {
        if is_quoted {
            repaired.push_str(piece);
        } else {
            let mut text = piece.to_owned();
            for word in ["-inf", "inf", "-nan", "nan"] {
                text = text.replace(word, "null");
            }
            repaired.push_str(&text);
        }

        // The quote that ends the piece is escaped if an odd number of backslashes comes before it.
        let backslashes = piece.chars().rev().skip(1).take_while(|&c| c == '\\').count();
        if backslashes % 2 == 0 {
            is_quoted = !is_quoted;
        }
    }
    serde_json::from_str(&repaired)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_monitor_reply_with_inf_nan_or_invalid_utf8_is_parsed_and_keeps_its_strings() {
        let reply = b"[{\"score\":inf,\"pool\":\"inf \\\" nan\\\\\",\"info\":[-nan, -inf,1.5],\"snap\":\"\xff\"}]";
        let expected = json!([{"score": null, "pool": "inf \" nan\\", "info": [null, null, 1.5], "snap": "\u{fffd}"}]);
        assert_eq!(parse::<Value>(reply).unwrap(), expected);
    }
}
