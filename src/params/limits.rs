//! IOPS and bandwidth limits, in ceph-csi's spelling. They are the only mutable parameters.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Strings, keys, read, topology};
use crate::ceph::MetadataChanges;
use crate::error::{Result, bail, ensure, error};
use crate::host::throttle::Throttle;

const BASE_SIZE: &str = "baseVolSizeBytes";
const GIB: u64 = 1 << 30;

/// One limit: the part of its parameters' names, and of librbd's setting.
#[derive(Clone, Copy)]
struct Rate(&'static str, &'static str);

const IOPS: Rate = Rate("Iops", "iops");
const READ_IOPS: Rate = Rate("ReadIops", "read_iops");
const WRITE_IOPS: Rate = Rate("WriteIops", "write_iops");
const BPS: Rate = Rate("Bps", "bps");
const READ_BPS: Rate = Rate("ReadBps", "read_bps");
const WRITE_BPS: Rate = Rate("WriteBps", "write_bps");
const RATES: [Rate; 6] = [IOPS, READ_IOPS, WRITE_IOPS, BPS, READ_BPS, WRITE_BPS];

impl Rate {
    /// Its base, growth and cap.
    fn keys(self) -> [String; 3] {
        let (first, rest) = self.0.split_at(1);
        [format!("base{}", self.0), format!("{}{rest}PerGiB", first.to_lowercase()), format!("max{}", self.0)]
    }
}

/// Each name that may be given, with the one that is stored.
fn spellings() -> Vec<(String, String)> {
    let current = RATES.iter().flat_map(|rate| rate.keys()).chain([BASE_SIZE.to_owned()]).map(|key| (key.clone(), key));
    let earlier = RATES.iter().flat_map(|rate| {
        let [base, growth, _] = rate.keys();
        [(format!("Base{}", rate.0.replace("Bps", "BytesPerSecond")), base), (format!("{}PerGiB", rate.0), growth)]
    });
    current.chain(earlier).chain([("BaseVolSizeBytes".to_owned(), BASE_SIZE.to_owned())]).collect()
}

pub fn names() -> Vec<String> {
    spellings().into_iter().map(|(given, _)| given).collect()
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Limits(BTreeMap<String, u64>);

impl Limits {
    /// The limits among a class's parameters.
    pub fn pick(strings: &Strings) -> Result<Self> {
        // librbd's token buckets overflow well before 64 bits.
        let number = |text: &str| {
            let value = text.parse::<u64>().ok().filter(|&value| value < 1 << 53);
            value.ok_or_else(|| error!(Invalid, "{text:?} must be a number in plain digits, or 0 for no limit"))
        };
        let mut values = BTreeMap::new();
        for (given, stored_name) in spellings() {
            if let Some(value) = read(strings, &given, number)? {
                let earlier = values.insert(stored_name.clone(), value);
                ensure!(
                    earlier.is_none_or(|earlier| earlier == value),
                    Invalid,
                    "parameters {given} and {stored_name} disagree; keep one"
                );
            }
        }
        Ok(Self(values))
    }

    /// Mutable parameters, among which nothing else may be.
    pub fn parse(strings: &Strings) -> Result<Self> {
        let names = names();
        keys::check_size(strings)?;
        if let Some(key) = keys::own_keys(strings).find(|key| !names.contains(key)) {
            let is_fixed = key == topology::KEY || keys::of_classes().contains(&key.as_str());
            ensure!(
                !is_fixed,
                Invalid,
                "parameter {key} is immutable: only a StorageClass can set it, when the volume is created"
            );
            keys::check_spelling(key, &names.iter().map(String::as_str).collect::<Vec<_>>())?;
            bail!(Invalid, "{key:?} is not a mutable parameter; only limits such as maxReadIops are");
        }
        Self::pick(strings)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What `changes` leaves out stays, and 0 removes a setting.
    pub fn updated(&self, changes: &Self) -> Result<Self> {
        let mut values = self.0.clone();
        values.extend(changes.0.clone());
        values.retain(|key, value| *value > 0 || key == BASE_SIZE);
        for [base, growth, _] in RATES.map(Rate::keys) {
            let is_complete = values.contains_key(&base) && values.contains_key(BASE_SIZE);
            ensure!(
                is_complete || !values.contains_key(&growth),
                Invalid,
                "parameter {growth} needs {base} and {BASE_SIZE}"
            );
        }
        Ok(Self(values))
    }

    /// `overrides` win, before anything is checked.
    pub fn overridden_by(&self, overrides: &Self) -> Result<Self> {
        Self::default().updated(&Self(self.0.clone().into_iter().chain(overrides.0.clone()).collect()))
    }

    fn rate(&self, rate: Rate, size: u64) -> Option<u64> {
        let [base, growth, cap] = rate.keys().map(|key| self.0.get(&key).copied());
        let extra_gib = size.saturating_sub(self.0.get(BASE_SIZE).copied().unwrap_or(size)) / GIB;
        lower(base.map(|base| base.saturating_add(extra_gib.saturating_mul(growth.unwrap_or(0)))), cap)
    }

    /// What makes librbd go from the `previous` limits to these. Settings that the driver never
    /// made are left alone.
    pub fn librbd_settings(&self, previous: &Self, size: u64) -> MetadataChanges {
        let touched = RATES.into_iter().filter(|&rate| self.rate(rate, size).or(previous.rate(rate, size)).is_some());
        touched
            .map(|rate| {
                (format!("conf_rbd_qos_{}_limit", rate.1), self.rate(rate, size).map(|limit| limit.to_string().into()))
            })
            .collect()
    }

    /// The kernel has no limit on reads and writes together, so such a one holds for each.
    pub fn throttle(&self, size: u64) -> Throttle {
        let either = |one, both| lower(self.rate(one, size), self.rate(both, size));
        Throttle {
            read_bps: either(READ_BPS, BPS),
            write_bps: either(WRITE_BPS, BPS),
            read_iops: either(READ_IOPS, IOPS),
            write_iops: either(WRITE_IOPS, IOPS),
        }
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

fn lower(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::strings;

    fn limits(pairs: &[(&str, &str)]) -> Result<Limits> {
        Limits::default().updated(&Limits::parse(&strings(pairs))?)
    }

    #[test]
    fn a_limit_grows_with_the_volume_up_to_its_cap() {
        let limits =
            limits(&[("baseIops", "100"), ("iopsPerGiB", "10"), ("maxIops", "150"), (BASE_SIZE, "2147483648")])
                .unwrap();
        let sizes = [GIB, 3 * GIB - 1, 3 * GIB, 6 * GIB, u64::MAX];
        assert_eq!(sizes.map(|size| limits.rate(IOPS, size).unwrap()), [100, 100, 110, 140, 150]);
    }

    #[test]
    fn the_earlier_spelling_means_the_same() {
        let earlier =
            limits(&[("BaseReadBytesPerSecond", "5"), ("ReadBpsPerGiB", "1"), ("BaseVolSizeBytes", "0")]).unwrap();
        assert_eq!(earlier, limits(&[("baseReadBps", "5"), ("readBpsPerGiB", "1"), (BASE_SIZE, "0")]).unwrap());
    }

    #[test]
    fn the_kernel_gets_the_lower_of_a_direction_and_the_total() {
        let throttle =
            limits(&[("maxReadIops", "10"), ("baseIops", "20"), ("maxWriteBps", "0")]).unwrap().throttle(GIB);
        assert_eq!(throttle, Throttle { read_iops: Some(10), write_iops: Some(20), ..Throttle::default() });
    }

    #[test]
    fn what_would_have_no_effect_is_refused() {
        for (pairs, words) in [
            (&[("iopsPerGiB", "1")][..], "needs baseIops"),
            (&[("maxIops", "-1")], "plain digits"),
            (&[("baseIops", "1"), ("BaseIops", "2")], "disagree"),
            (&[("maxReadIOPS", "1")], "\"maxReadIops\""),
            (&[("pool", "x")], "pool is immutable"),
            (&[("colour", "x")], "not a mutable parameter"),
        ] {
            assert!(limits(pairs).unwrap_err().message.contains(words), "{pairs:?}");
        }
    }
}
