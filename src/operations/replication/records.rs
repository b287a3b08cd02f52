//! Sends an image's changed records to its other sites at once, without waiting for a schedule.

use std::collections::BTreeMap;

use super::member::Member;
use crate::ceph::{MirrorMode, Mirroring};
use crate::error::Result;
use crate::id::digest;
use crate::store::volume::journaled;
use crate::store::volume::record::encode;
use crate::store::{VolumeImage, lifecycle, offer_mirror_snapshot};

/// Holds [`Digests`] of what the other sites have been sent.
const SENT_KEY: &str = ".rbd-csi/sent";

type Digests = BTreeMap<String, String>;

fn digests(records: &BTreeMap<String, Vec<u8>>) -> Digests {
    records.iter().map(|(key, value)| (key.clone(), hex::encode(digest::<8>(&[value])))).collect()
}

fn mirrored_records(image: &VolumeImage) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut records = image.pool.metadata_under(&image.image_id, "")?;
    records.retain(|key, _| lifecycle::is_metadata_sent_to_mirrors(key));
    Ok(records)
}

/// Runs `send`, which gives the other sites all records.
pub fn noting_all_as_sent(member: &Member<'_>, send: impl FnOnce() -> Result<()>) -> Result<()> {
    let _records_lock = journaled::lock_records(&member.image)?;
    let present = digests(&mirrored_records(&member.image)?);
    send()?;
    member.image.set_site_local_metadata(SENT_KEY, Some(encode(&present)?))
}

/// Sends what has changed since the last time. With mirror snapshots, that spares waiting for a
/// schedule that may not exist. With a journal, it makes up for releases that wrote past it.
pub fn send_records(member: &Member<'_>) -> Result<()> {
    if member.mirroring != Mirroring::Primary {
        return Ok(());
    }
    let image = &member.image;
    let _records_lock = journaled::lock_records(image)?;
    let (records, noted) = (mirrored_records(image)?, image.metadata(SENT_KEY)?);
    let (present, sent) = (digests(&records), serde_json::from_slice::<Digests>(&noted).unwrap_or_default());
    if present == sent {
        return Ok(());
    }
    if image.peek()?.mirror_mode()? == MirrorMode::Journal {
        let changed = records.iter().filter(|(key, _)| present.get(*key) != sent.get(*key));
        journaled::write(image, changed.map(|(key, value)| (key, Some(value.as_slice()))))?;
    } else if !offer_mirror_snapshot(image).inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false) {
        // They travel with the next one, and a failover must not wait for that.
        return Ok(());
    }
    image.set_site_local_metadata(SENT_KEY, Some(encode(&present)?))
}

/// For the end of the mirroring.
pub fn forget_what_was_sent(member: &Member<'_>) -> Result<()> {
    member.image.set_site_local_metadata(SENT_KEY, None)
}
