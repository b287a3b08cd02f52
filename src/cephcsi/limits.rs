//! Converts the IOPS and bandwidth limits that ceph-csi has put in an image's metadata into the driver's parameters.

use crate::error::{Kind, Result};
use crate::params::{Limits, Strings};
use crate::store::VolumeImage;

const KRBD_PREFIX: &str = ".rbd.csi.ceph.com/cgroup_qos_max_";
pub const MOUNTER_KEY: &str = "csi.ceph.com/mounter";
/// The three spellings of each rate: in a metadata key, inside a parameter's name, and at the start of a parameter's
/// name.
const RATES: [(&str, &str, &str); 6] = [
    ("iops", "Iops", "iops"),
    ("read_iops", "ReadIops", "readIops"),
    ("write_iops", "WriteIops", "writeIops"),
    ("bps", "Bps", "bps"),
    ("read_bps", "ReadBps", "readBps"),
    ("write_bps", "WriteBps", "writeBps"),
];

/// Returns the limits of ceph-csi that the driver must take over, both for krbd and for rbd-nbd.
pub fn limits_of(image: &VolumeImage) -> Result<Limits> {
    let mut parameters = growing_limits(image)?;
    let for_krbd = metadata_under(image, KRBD_PREFIX)?;
    for (key, name, _) in RATES {
        if let Some(value) = for_krbd.get(key) {
            parameters.insert(format!("max{name}"), value.clone());
        }
    }
    Limits::from_class(&parameters).map_err(|fault| fault.with_kind(Kind::Precondition).about(image))
}

/// Returns the rbd-nbd limits that grow with the volume's size, as parameters. librbd enforces the fixed limits by
/// itself.
pub fn growing_limits(image: &VolumeImage) -> Result<Strings> {
    let saved = metadata_under(image, "rbd_")?;
    let mut parameters = Strings::new();
    let positive = |key: String| saved.get(&key).filter(|value| value.parse::<u64>().is_ok_and(|number| number > 0));
    let Some(base_size) = saved.get("base_qos_vol_size").filter(|value| value.parse::<u64>().is_ok()) else {
        return Ok(parameters);
    };
    // A clone inherits these metadata keys even if the clone uses another mounter, for which the keys mean nothing.
    if !matches!(image.metadata(MOUNTER_KEY)?.as_slice(), b"" | b"rbd-nbd") {
        return Ok(parameters);
    }

    for (key, name, start) in RATES {
        if let Some(base) = positive(format!("base_qos_{key}_limit"))
            && let Some(growth) = positive(format!("{key}_per_gib_limit"))
        {
            parameters.insert("baseVolSizeBytes".to_owned(), base_size.clone());
            parameters.insert(format!("base{name}"), base.clone());
            parameters.insert(format!("{start}PerGiB"), growth.clone());
            if let Some(maximum) = positive(format!("max_qos_{key}_limit")) {
                parameters.insert(format!("max{name}"), maximum.clone());
            }
        }
    }
    Ok(parameters)
}

fn metadata_under(image: &VolumeImage, prefix: &str) -> Result<Strings> {
    let values = image.pool.metadata_under(&image.image_id, prefix)?;
    Ok(values.into_iter().map(|(key, value)| (key, String::from_utf8_lossy(&value).into_owned())).collect())
}
