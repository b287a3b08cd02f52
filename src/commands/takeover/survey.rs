//! What in a pool of ceph-csi's this driver cannot serve, or serves differently. It changes nothing.

use crate::cephcsi::journal::Kind;
use crate::cephcsi::{encryption_of, entry_of, growing_limits};
use crate::error::{self, Result};
use crate::finding::Finding;
use crate::id::{IN_TREE_PREFIX, TEMP_SUFFIX, Uuid};
use crate::session::{Backend, Session};
use crate::store::{Inventory, VolumeImage};

/// `None` for an image that is no volume or snapshot of ceph-csi's.
pub fn survey_image(session: &Session, image: &VolumeImage, backend: &Backend) -> Result<Option<Vec<Finding>>> {
    let instance = &backend.instance;
    let name = image.name.as_str();
    let Some(uuid) = Uuid::at_end_of(name).filter(|_| !name.ends_with(TEMP_SUFFIX)) else { return Ok(None) };
    let entry = entry_of(image)?.map(|(_, entry)| entry);

    let mut findings = Vec::new();
    let kms =
        encryption_of(image, entry.as_ref(), name).map(|encryption| encryption.and_then(|encryption| encryption.kms));
    match kms.and_then(|kms| kms.map_or(Ok(()), |id| backend.kms.check(&id))) {
        Err(refusal) if refusal.kind() == error::Kind::Precondition => findings.push(Finding::blocker(image, refusal)),
        other => other?,
    }

    let opened = image.peek()?;

    let mut warn = |problem: &str| findings.push(Finding::warning(image, problem));
    let has_known_name = name.starts_with(IN_TREE_PREFIX)
        || [Kind::Volume, Kind::Snapshot]
            .iter()
            .any(|kind| kind.default_name(&uuid).is_ok_and(|known| known == image.name));
    match &entry {
        None if !has_known_name && image.record.is_none() => {
            warn("it has no journal entry; if it is a volume, stage it once before anything else is done with it")
        }
        Some(entry) if entry.reservation(session, instance)?.is_none() => warn(&format!(
            "the journal of instance \"{instance}\" does not list it, so its delete would leave a key behind; \
             give this driver ceph-csi's --instanceid"
        )),
        _ => {}
    }
    if opened.is_snapshot_mirrored_clone()? {
        warn(
            "it is a mirrored clone, whose other copy Ceph may have corrupted; disable its replication, and enable it with flattenMode force",
        );
    }
    // ceph-csi's own groups have a UUID, and are served.
    if let Some(group) = opened.group()?.filter(|group| Uuid::at_end_of(group).is_none()) {
        warn(&format!("it cannot be deleted while it is in the RBD group {group:?}"));
    }
    let inventory = Inventory::read(image, &opened)?;
    let foreign: Vec<_> = inventory.foreign_names().into_iter().filter(|snapshot| *snapshot != name).collect();
    if !foreign.is_empty() {
        warn(&format!("it cannot be deleted while it has the snapshots {foreign:?}"));
    }
    // An earlier release has adopted it without them.
    if image.record.as_ref().is_some_and(|record| record.limits.is_empty()) && !growing_limits(image)?.is_empty() {
        warn("its limits stay in force but no longer grow with it; set them again with a VolumeAttributesClass");
    }
    Ok(Some(findings))
}
