//! The IOPS and bandwidth limits that ceph-csi has put in an image's metadata, as parameters.

use crate::error::{Kind, Result};
use crate::params::{Limits, Strings};
use crate::store::VolumeImage;

const KRBD_PREFIX: &str = ".rbd.csi.ceph.com/cgroup_qos_max_";
pub const MOUNTER_KEY: &str = "csi.ceph.com/mounter";
/// Each as it stands in metadata keys, in parameters, and at the start of one.
const RATES: [(&str, &str, &str); 6] = [
    ("iops", "Iops", "iops"),
    ("read_iops", "ReadIops", "readIops"),
    ("write_iops", "WriteIops", "writeIops"),
    ("bps", "Bps", "bps"),
    ("read_bps", "ReadBps", "readBps"),
    ("write_bps", "WriteBps", "writeBps"),
];

pub fn limits_of(image: &VolumeImage) -> Result<Limits> {
    let mut parameters = growing_limits(image)?;
    let for_krbd = metadata_under(image, KRBD_PREFIX)?;
    parameters
        .extend(RATES.iter().filter_map(|(key, name, _)| Some((format!("max{name}"), for_krbd.get(*key)?.clone()))));
    Limits::parse(&parameters).map_err(|fault| fault.with_kind(Kind::Precondition).about(image))
}

/// Those of rbd-nbd's limits that follow the size. librbd keeps the others in force by itself.
pub fn growing_limits(image: &VolumeImage) -> Result<Strings> {
    let (saved, mut parameters) = (metadata_under(image, "rbd_")?, Strings::new());
    let positive = |key: String| saved.get(&key).filter(|value| value.parse::<u64>().is_ok_and(|number| number > 0));
    let Some(base_size) = saved.get("base_qos_vol_size").filter(|value| value.parse::<u64>().is_ok()) else {
        return Ok(parameters);
    };
    // A clone inherits them, whatever its mounter.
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
            parameters.extend(positive(format!("max_qos_{key}_limit")).map(|cap| (format!("max{name}"), cap.clone())));
        }
    }
    Ok(parameters)
}

fn metadata_under(image: &VolumeImage, prefix: &str) -> Result<Strings> {
    let values = image.pool.metadata_under(&image.image_id, prefix)?;
    Ok(values.into_iter().map(|(key, value)| (key, String::from_utf8_lossy(&value).into_owned())).collect())
}
