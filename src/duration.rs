//! Durations in Go's spelling, and days.

use std::time::Duration;

use fundu::TimeUnit::{Day, Hour, MicroSecond, MilliSecond, Minute, NanoSecond, Second};
use fundu::{CustomDurationParser, CustomTimeUnit};

use crate::error::{Result, error};

const UNITS: [CustomTimeUnit<'_>; 7] = [
    CustomTimeUnit::with_default(NanoSecond, &["ns"]),
    CustomTimeUnit::with_default(MicroSecond, &["us", "µs"]),
    CustomTimeUnit::with_default(MilliSecond, &["ms"]),
    CustomTimeUnit::with_default(Second, &["s"]),
    CustomTimeUnit::with_default(Minute, &["m"]),
    CustomTimeUnit::with_default(Hour, &["h"]),
    CustomTimeUnit::with_default(Day, &["d"]),
];
/// Keeps a time that it is added to from overflowing.
const LIMIT: Duration = Duration::from_secs(10_000_000_000);

/// Such as `30s`, `2m30s` or `1.5h`.
pub fn duration(text: &str) -> Result<Duration> {
    let parser = CustomDurationParser::builder()
        .time_units(&UNITS)
        .disable_exponent()
        .disable_infinity()
        .parse_multiple(None)
        .build();
    // The parser would take a number with no unit for seconds, also in the middle.
    let is_one_number = |part: &str| part.is_empty() || (!part.starts_with('+') && part.parse::<f64>().is_ok());
    let has_units =
        text == "0" || (text.ends_with(char::is_alphabetic) && text.split(char::is_alphabetic).all(is_one_number));
    let parsed = parser.parse(text).ok().and_then(|parsed| Duration::try_from(parsed).ok());
    parsed
        .filter(|parsed| has_units && *parsed < LIMIT)
        .ok_or_else(|| error!(Invalid, "expected a duration such as 30s, 2m30s or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_in_go() {
        for (text, seconds) in [
            ("0", 0.0),
            ("2m30s", 150.0),
            ("1.5h", 5400.0),
            ("1d", 86_400.0),
            ("250ms", 0.25),
            (".5h", 1800.0),
            ("1.h", 3600.0),
            ("0.001h", 3.6),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_secs_f64(seconds)));
        }
        for text in ["30", "s", "1w", "", "-1s", "1.2.3s", "1h30", "1 30m"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
