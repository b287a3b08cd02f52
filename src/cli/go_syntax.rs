//! Go's flag syntax, which ceph-csi's deployments are written in.

use std::ffi::OsString;
use std::time::Duration;

use crate::error::{Result, error};

/// Doubles the dash of `-flag`, and drops `--flag=`, which templates write for an unset value.
pub fn normalise(args: impl Iterator<Item = OsString>, command: &clap::Command) -> Vec<OsString> {
    let is_flag =
        |name| matches!(name, "help" | "version") || command.get_arguments().any(|arg| arg.get_long() == Some(name));
    let args: Vec<OsString> = args.collect();
    let mut normal = Vec::new();
    for arg in &args {
        let flag = arg.to_str().and_then(|text| text.strip_prefix("--").or(text.strip_prefix('-')));
        match flag.map(|flag| (flag, flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))))) {
            Some((_, (name, Some("")))) if is_flag(name) => {}
            Some((flag, (name, _))) if is_flag(name) => normal.push(format!("--{flag}").into()),
            _ => normal.push(arg.clone()),
        }
    }
    normal
}

/// Such as `30s`, `2m30s` or `1.5h`.
pub fn duration(text: &str) -> Result<Duration> {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let parse = || {
        let (mut rest, mut seconds) = (text, 0.0);
        while !rest.is_empty() && text != "0" {
            let (number, tail) = rest.split_at(rest.find(|c| !is_number(c))?);
            let (unit, tail) = tail.split_at(tail.find(is_number).unwrap_or(tail.len()));
            let units =
                [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
            seconds += number.parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit)?.1;
            rest = tail;
        }
        Duration::try_from_secs_f64(seconds).ok()
    };
    parse().ok_or_else(|| error!(Invalid, "expected a duration such as 30s or 2m30s"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_in_go() {
        for (text, seconds) in [("0", 0.0), ("2m30s", 150.0), ("1.5h", 5400.0), ("250ms", 0.25)] {
            assert_eq!(duration(text), Ok(Duration::from_secs_f64(seconds)));
        }
        for text in ["30", "s", "1d", "-1s", "1.2.3s"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
