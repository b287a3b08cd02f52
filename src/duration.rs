//! Durations in Go's spelling, and days.

use std::time::Duration;

use crate::error::{Result, error};

/// Such as `30s`, `2m30s` or `1.5h`.
pub fn duration(text: &str) -> Result<Duration> {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let parse = || {
        let (mut rest, mut seconds) = (text, 0.0);
        while !rest.is_empty() && text != "0" {
            let (number, tail) = rest.split_at(rest.find(|c| !is_number(c))?);
            let (unit, tail) = tail.split_at(tail.find(is_number).unwrap_or(tail.len()));
            let units = [
                ("ns", 1e-9),
                ("us", 1e-6),
                ("µs", 1e-6),
                ("ms", 1e-3),
                ("s", 1.0),
                ("m", 60.0),
                ("h", 3600.0),
                ("d", 86_400.0),
            ];
            seconds += number.parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit)?.1;
            rest = tail;
        }
        Duration::try_from_secs_f64(seconds).ok().filter(|_| !text.is_empty() && seconds < 1e10)
    };
    parse().ok_or_else(|| error!(Invalid, "expected a duration such as 30s, 2m30s or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_in_go() {
        for (text, seconds) in [("0", 0.0), ("2m30s", 150.0), ("1.5h", 5400.0), ("1d", 86_400.0), ("250ms", 0.25)] {
            assert_eq!(duration(text), Ok(Duration::from_secs_f64(seconds)));
        }
        for text in ["30", "s", "1w", "", "-1s", "1.2.3s"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
