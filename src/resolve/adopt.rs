//! Gives an image of ceph-csi's a record, in one step, and with it an ID of ours.
//!
//! ceph-csi keeps a snapshot as an image of its own with one RBD snapshot of the same name. That
//! is adopted as what it resembles: a deleted volume that is kept for its snapshot.

use super::locate::Located;
use super::lookup;
use super::lookup::id_for_existing;
use crate::cephcsi::{encryption_of, journal, limits_of};
use crate::config::Secrets;
use crate::error::{Result, ensure};
use crate::id::Generation;
use crate::id::{Handle, ImageName, SnapshotId, SnapshotKey, Uuid, VolumeId};
use crate::kms::Encryption;
use crate::params::Strings;
use crate::session::Backend;
use crate::store::lifecycle;
use crate::store::{Contents, Record, SnapshotRecord, Swap, VolumeImage, snapshot_records};

pub fn adopt_volume(backend: &Backend, located: &Located, image: VolumeImage, handle: &Handle) -> Result<VolumeImage> {
    let mut image = adopt(located, image, handle, |image, encryption| {
        let mut record = record_for(backend, located, &located.name)?;
        record.handle = Some(handle.clone());
        record.limits = limits_of(image)?;
        record.encryption = encryption;
        lifecycle::adopt_volume(image, record)
    })?;
    let record = image.own_record()?.clone();
    ensure!(
        record.handle.as_ref().is_some_and(|own| own.is_for_same_image(handle)),
        Precondition,
        "ceph-csi's journal leads from {handle} to {image}, but that is another volume; `rbd-csi volumes` lists it"
    );
    // After a failover the ID is the other site's. One that snapshots were issued under must stay.
    if record.state().is_live() && !image.is_where_its_id_leads() && snapshot_records(&image, "")?.is_empty() {
        image.ensure_not_secondary(&image.peek()?)?;
        lifecycle::reissue_id(&mut image, record_for(backend, located, &located.name)?.id)?;
    }
    Ok(image)
}

/// The ID of an adopted image, provided that calls with it would reach that very image.
pub fn usable_id(backend: &Backend, located: &Located, image: &VolumeImage, secrets: &Secrets) -> Result<VolumeId> {
    let id = &image.own_record()?.id;
    if !image.is_where_its_id_leads() {
        let session = backend.connect(&id.cluster, secrets)?;
        let is_here = session.cluster.fsid()? == located.session.cluster.fsid()?
            && lookup::holder(&session, id)?.is_some_and(|found| found.image_id == image.image_id);
        ensure!(
            is_here,
            Precondition,
            "{image} has snapshots from clusterID \"{}\"; give that config entry this cluster's monitors, \
             and this pool the name that it had there",
            id.cluster
        );
    }
    Ok(id.clone())
}

pub fn adopt_snapshot(
    backend: &Backend,
    located: &Located,
    image: VolumeImage,
    handle: &Handle,
) -> Result<Option<SnapshotId>> {
    let image = adopt(located, image, handle, |image, encryption| {
        let mut record = record_for(backend, located, &located.name)?;
        record.encryption = encryption;
        let key = SnapshotKey::new(&backend.instance, &record.request_name, record.id.token.generation);
        let id = SnapshotId { volume: record.id.clone(), key };
        let source = located.journal.as_ref().and_then(journal::Entry::source).and_then(Uuid::at_end_of);
        let source = source.map(|uuid| Handle::new(&handle.cluster, located.pool.number(), &uuid));
        let snapshot = SnapshotRecord::adopted(id, &record.request_name, located.name.to_string(), handle, source);
        lifecycle::adopt_snapshot_image(image, record, snapshot.as_change()?)
    })?;
    let is_meant = |record: &SnapshotRecord| record.handle.as_ref().is_some_and(|own| own.is_for_same_image(handle));
    Ok(snapshot_records(&image, "")?.into_iter().find(is_meant).map(|record| record.id))
}

/// For `name`, which is the located image's or that of its temporary parent.
pub fn record_for(backend: &Backend, located: &Located, name: &ImageName) -> Result<Record> {
    let id = id_for_existing(&located.pool, name, Generation::derive(name))?;
    let request_name = located.journal.as_ref().and_then(journal::Entry::request_name).unwrap_or(name.as_str());
    let mut record = Record::new(name, id, request_name, backend.instance.as_str(), Strings::new());
    record.contents = Contents::Unknown;
    Ok(record)
}

fn adopt(
    located: &Located,
    mut image: VolumeImage,
    handle: &Handle,
    write_record: impl FnOnce(&mut VolumeImage, Option<Encryption>) -> Result<Swap>,
) -> Result<VolumeImage> {
    if image.record.is_some() {
        return Ok(image);
    }
    let encryption = encryption_of(&image, located.journal.as_ref(), &handle.to_string())?;
    image.ensure_not_secondary(&image.peek()?)?;
    let outcome = write_record(&mut image, encryption)?;
    if outcome == Swap::Applied {
        tracing::info!("adopted {image} from ceph-csi");
    } else if let Some(adopted) = image.reread()?.filter(|now| now.record.is_some()) {
        // Another process was first.
        return Ok(adopted);
    }
    image.ensure_applied(outcome).map(|()| image)
}
