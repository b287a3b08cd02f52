//! The parameters that shape an image.

use super::{Strings, read, read_unless_empty};
use crate::ceph::{Features, Layout, Striping};
use crate::error::{Result, bail, ensure, error};
use crate::id::PoolName;

/// Each feature that can be asked for, with the one that it needs.
const FEATURES: [(Features, Option<Features>); 6] = [
    (Features::LAYERING, None),
    (Features::EXCLUSIVE_LOCK, None),
    (Features::OBJECT_MAP, Some(Features::EXCLUSIVE_LOCK)),
    (Features::FAST_DIFF, Some(Features::OBJECT_MAP)),
    (Features::DEEP_FLATTEN, None),
    (Features::JOURNALING, Some(Features::EXCLUSIVE_LOCK)),
];

pub fn parse(strings: &Strings) -> Result<Layout> {
    let object_size = read_unless_empty(strings, "objectSize", object_size)?;
    let unit = read_unless_empty(strings, "stripeUnit", positive)?;
    let striping = match (unit, read_unless_empty(strings, "stripeCount", positive)?) {
        (Some(unit), Some(count)) => Some(Striping { unit, count }),
        (None, None) => None,
        _ => bail!(Invalid, "parameters stripeUnit and stripeCount go together; give both or neither"),
    };
    ensure!(
        unit.is_none_or(|unit| unit.is_power_of_two() && unit >= 512 && object_size.is_none_or(|size| unit <= size)),
        Invalid,
        "parameter stripeUnit must be a power of two from 512 to the object size"
    );
    Ok(Layout {
        features: read(strings, "imageFeatures", features)?,
        object_size,
        striping,
        data_pool: read(strings, "dataPool", PoolName::new)?,
    })
}

fn positive(text: &str) -> Result<u64> {
    let number = text.parse::<u32>().ok().filter(|&number| number > 0);
    number
        .map(u64::from)
        .ok_or_else(|| error!(Invalid, "{text:?} must be a number from 1 to {}, in plain digits", u32::MAX))
}

fn object_size(text: &str) -> Result<u64> {
    let size = positive(text)?;
    ensure!(
        size.is_power_of_two() && (4096..=32 << 20).contains(&size),
        Invalid,
        "{size} must be a power of two from 4096 to 33554432"
    );
    Ok(size)
}

fn features(text: &str) -> Result<Features> {
    let mut chosen = Features::default();
    for name in text.split(',').map(str::trim) {
        let Some((feature, _)) = FEATURES.iter().find(|(feature, _)| feature.to_string() == name) else {
            let all = FEATURES.iter().fold(Features::default(), |all, (feature, _)| all.with(*feature));
            bail!(Invalid, "{name:?} is not a feature; choose from {all}");
        };
        chosen = chosen.with(*feature);
    }
    for (feature, needed) in FEATURES.into_iter().filter(|(feature, _)| chosen.contains(*feature)) {
        if let Some(needed) = needed.filter(|needed| !chosen.contains(*needed)) {
            bail!(Invalid, "{feature} needs {needed} too");
        }
    }
    Ok(chosen)
}
