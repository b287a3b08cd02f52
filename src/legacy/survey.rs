//! What in a pool of ceph-csi's this driver cannot serve, or serves differently. It changes nothing.

use super::encryption::encryption_of;
use super::handle::{IN_TREE_PREFIX, TEMP_SUFFIX, Uuid};
use super::identity::entry_of;
use super::journal::{self, Kind};
use super::obstacles::ensure_unrestricted;
use crate::ceph::{MirrorMode, Mirroring, Pool};
use crate::error::{self, Result};
use crate::finding::Finding;
use crate::id::InstanceId;
use crate::snapshot::Inventory;
use crate::volume::{Backend, Session, Stored};

pub fn survey_pool(pool: &Pool, instance: &InstanceId) -> Result<Vec<Finding>> {
    let finding = |name| {
        Finding::blocker(
            format!("group {pool}/{name}"),
            "ceph-csi's volume groups and group snapshots are not served; delete it first",
        )
    };
    Ok(journal::group_names(pool, instance)?.iter().map(finding).collect())
}

/// `None` for an image that is no volume or snapshot of ceph-csi's.
pub fn survey_image(session: &Session, stored: &Stored, backend: &Backend) -> Result<Option<Vec<Finding>>> {
    let instance = &backend.instance;
    let name = stored.name.as_str();
    let Some(uuid) = Uuid::at_end_of(name).filter(|_| !name.ends_with(TEMP_SUFFIX)) else { return Ok(None) };
    let entry = entry_of(stored)?.map(|(_, entry)| entry);

    let mut findings = Vec::new();
    let kms =
        encryption_of(stored, entry.as_ref(), name).map(|encryption| encryption.and_then(|encryption| encryption.kms));
    for obstacle in [kms.and_then(|kms| kms.map_or(Ok(()), |id| backend.kms.check(&id))), ensure_unrestricted(stored)] {
        match obstacle {
            Err(refusal) if refusal.kind == error::Kind::Precondition => {
                findings.push(Finding::blocker(stored, refusal))
            }
            other => other?,
        }
    }
    let image = stored.peek()?;

    let mut warn = |problem: &str| findings.push(Finding::warning(stored, problem));
    let has_known_name = name.starts_with(IN_TREE_PREFIX)
        || [Kind::Volume, Kind::Snapshot]
            .iter()
            .any(|kind| kind.default_name(&uuid).is_ok_and(|known| known == stored.name));
    match &entry {
        None if !has_known_name && stored.record.is_none() => {
            warn("it has no journal entry; if it is a volume, stage it once before anything else is done with it")
        }
        Some(entry) if entry.reservation(session, instance)?.is_none() => warn(&format!(
            "the journal of instance \"{instance}\" does not list it, so its delete would leave a key behind; \
             give this driver ceph-csi's --instanceid"
        )),
        _ => {}
    }
    if stored.header.parent_pool.is_some()
        && image.mirroring()? == Mirroring::Primary
        && image.mirror_mode()? == MirrorMode::Snapshot
    {
        warn(
            "it is a mirrored clone, whose other copy Ceph may have corrupted; disable its replication, and enable it with flattenMode force",
        );
    }
    if let Some(group) = image.group()? {
        warn(&format!("it cannot be deleted while it is in the RBD group {group:?}"));
    }
    let inventory = Inventory::read(stored, &image)?;
    let foreign: Vec<_> = inventory.foreign_names().into_iter().filter(|snapshot| *snapshot != name).collect();
    if !foreign.is_empty() {
        warn(&format!("it cannot be deleted while it has the snapshots {foreign:?}"));
    }
    if !stored.metadata("rbd_base_qos_vol_size")?.is_empty() {
        warn("its limits stay in force but no longer grow with it; set them again with a VolumeAttributesClass");
    }
    Ok(Some(findings))
}
