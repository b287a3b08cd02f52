//! The parameters of csi-addons' classes: for replication, volume groups and network fences.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Strings, boolean, keys, read, read_unless_empty, require};
use crate::ceph::MirrorMode;
use crate::error::{Result, bail, ensure};
use crate::id::{ClusterId, NamePrefix, PoolName};

/// Operators put one set of parameters into both the replication class and the group's.
const KEYS: [&str; 11] = [
    "mirroringMode",
    "schedulingInterval",
    "schedulingStartTime",
    "flattenMode",
    "force",
    "groupConsistency",
    "clusterID",
    "pool",
    "journalPool",
    "volumeNamePrefix",
    "volumeGroupNamePrefix",
];

fn check_keys(strings: &Strings, known: &[&str]) -> Result<()> {
    keys::check_other_class(strings, known)
}

/// When the mgr takes mirror snapshots.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Schedule {
    pub interval: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_time: Option<String>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Schedule {
    /// The start time as a mgr of the other kind takes it: with a date if it has none, and without if it has.
    pub fn other_start_time(&self) -> Option<String> {
        let given = self.start_time.as_ref()?;
        Some(given.split_once('T').map_or_else(|| format!("1970-01-01T{given}"), |(_, time)| time.to_owned()))
    }
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicationClass {
    pub mode: MirrorMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Schedule>,
    /// A clone is flattened before it is mirrored.
    pub flatten: bool,
    /// Only for disabling.
    #[serde(skip)]
    pub force: bool,
    /// Only for a change of a group's members: each may fail over as of an instant of its own.
    #[serde(skip)]
    pub per_volume: bool,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl ReplicationClass {
    pub fn parse(strings: &Strings) -> Result<Self> {
        check_keys(strings, &KEYS)?;
        let mode = read_unless_empty(strings, "mirroringMode", |text| match text {
            "snapshot" => Ok(MirrorMode::Snapshot),
            "journal" => Ok(MirrorMode::Journal),
            _ => bail!(Invalid, "{text:?} is neither snapshot nor journal"),
        })?;
        let flatten = read_unless_empty(strings, "flattenMode", |text| match text {
            "never" => Ok(false),
            "force" => Ok(true),
            _ => bail!(Invalid, "{text:?} is neither never nor force"),
        })?;
        let per_volume = read_unless_empty(strings, "groupConsistency", |text| match text {
            "instant" => Ok(false),
            "perVolume" => Ok(true),
            _ => bail!(Invalid, "{text:?} is neither instant nor perVolume"),
        })?;
        let interval = read_unless_empty(strings, "schedulingInterval", interval)?;
        let start = read_unless_empty(strings, "schedulingStartTime", start_time)?;
        ensure!(
            interval.is_some() || start.is_none(),
            Invalid,
            "parameter schedulingStartTime needs schedulingInterval"
        );
        Ok(Self {
            mode: mode.unwrap_or_default(),
            // A journal is replayed as it is written. The interval then only sets the caller's pace.
            schedule: interval.filter(|_| mode != Some(MirrorMode::Journal)).map(|interval| Schedule {
                interval,
                start_time: start,
                unknown: Map::new(),
            }),
            flatten: flatten.unwrap_or(false),
            force: read_unless_empty(strings, "force", boolean)?.unwrap_or(false),
            per_volume: per_volume.unwrap_or(false),
            unknown: Map::new(),
        })
    }

    /// For a class that is stored in place of `earlier`, whose fields of later releases it keeps.
    pub fn replacing(mut self, earlier: Self) -> Self {
        self.unknown = earlier.unknown;
        if let Some((schedule, earlier)) = self.schedule.as_mut().zip(earlier.schedule) {
            schedule.unknown = earlier.unknown;
        }
        self
    }
}

fn interval(text: &str) -> Result<String> {
    let digits = text.strip_suffix(['m', 'h', 'd']).filter(|digits| !digits.starts_with('+'));
    let is_valid = digits.is_some_and(|digits| digits.parse::<u32>().is_ok_and(|count| count > 0));
    ensure!(is_valid, Invalid, "{text:?} must be a number of minutes, hours or days, such as 5m, 1h or 1d");
    Ok(text.to_owned())
}

/// A time of day, as Ceph has it up to 20, or that after a date, as Ceph 21 has it.
fn start_time(text: &str) -> Result<String> {
    let Some((date, time)) = text.split_once(['T', ' ']) else { return time_of_day(text) };
    let is_date = humantime::parse_rfc3339(&format!("{date}T00:00:00Z")).is_ok();
    ensure!(is_date, Invalid, "{text:?} must start with a date, such as 2026-01-31, or be only a time of day");
    Ok(format!("{date}T{}", time_of_day(time)?))
}

fn time_of_day(text: &str) -> Result<String> {
    let is_clock = |clock: &str| {
        let parts: Vec<&str> = clock.split(':').collect();
        let is_below =
            |(part, limit): (&&str, u8)| part.len() == 2 && part.parse::<u8>().is_ok_and(|value| value < limit);
        parts.len() <= 3 && parts.iter().zip([24, 60, 60]).all(is_below)
    };
    let zoned = text.strip_suffix('Z').map_or_else(|| text.to_owned(), |clock| format!("{clock}+00:00"));
    ensure!(
        zoned.splitn(2, ['+', '-']).all(is_clock),
        Invalid,
        "{text:?} must be a time of day, such as 14:00:00-05:00"
    );
    Ok(zoned)
}

pub struct GroupClass {
    pub cluster: ClusterId,
    /// Where the group's record is kept. Its volumes may be in any pool.
    pub pool: PoolName,
    pub prefix: NamePrefix,
}

impl GroupClass {
    pub fn parse(strings: &Strings) -> Result<Self> {
        let prefix = read(strings, "volumeGroupNamePrefix", NamePrefix::new)?.or(read(
            strings,
            "volumeNamePrefix",
            NamePrefix::new,
        )?);
        Ok(Self {
            cluster: require(strings, "clusterID", ClusterId::new)?,
            pool: require(strings, "pool", PoolName::new)?,
            prefix: prefix.map_or_else(|| NamePrefix::new("csi-vol-group-"), Ok)?,
        })
    }
}

pub fn fence_cluster(strings: &Strings) -> Result<ClusterId> {
    check_keys(strings, &["clusterID"])?;
    require(strings, "clusterID", ClusterId::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<ReplicationClass> {
        ReplicationClass::parse(&pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect())
    }

    #[test]
    fn a_start_time_has_a_form_for_each_kind_of_mgr() {
        for (text, forms) in
            [("14:00", ["14:00", "1970-01-01T14:00"]), ("2026-01-31 14:00Z", ["2026-01-31T14:00+00:00", "14:00+00:00"])]
        {
            let schedule =
                parse(&[("schedulingInterval", "1h"), ("schedulingStartTime", text)]).unwrap().schedule.unwrap();
            assert_eq!([schedule.start_time.clone().unwrap(), schedule.other_start_time().unwrap()], forms);
        }
    }

    #[test]
    fn a_schedule_is_checked_before_it_reaches_the_mgr() {
        let schedule = parse(&[("schedulingInterval", "5m"), ("schedulingStartTime", "14:00Z")]).unwrap().schedule;
        let Schedule { interval, start_time, .. } = schedule.unwrap();
        assert_eq!((interval.as_str(), start_time.as_deref()), ("5m", Some("14:00+00:00")));
        assert_eq!(parse(&[("schedulingInterval", "5m"), ("mirroringMode", "journal")]).unwrap().schedule, None);
        for interval in ["5", "0m", "m", "30s", "1.5h", "+1m"] {
            assert!(parse(&[("schedulingInterval", interval)]).is_err(), "{interval}");
        }
        for time in ["25:00", "noon", "1:00", "14:00:00-", "2026-02-30T14:00", "2026-01-31T"] {
            assert!(parse(&[("schedulingInterval", "1h"), ("schedulingStartTime", time)]).is_err(), "{time}");
        }
        assert!(parse(&[("schedulingStartTime", "14:00")]).is_err());
        assert!(parse(&[("flatenMode", "force")]).unwrap_err().message.contains("flattenMode"));
    }
}
