//! Turns an RBD snapshot into what ceph-csi would have made: a clone of it, with one snapshot of its own name.
//!
//! The clone's record comes after its key and the journal, so one without is made anew. The original goes last.

use super::SNAPSHOT_NAMESPACE_KEY;
use super::{Replacement, Run, handle_for, keys, volume};
use crate::ceph::{Features, Image, Layout, MetadataChanges, Pool};
use crate::cephcsi::journal::{Kind, NewEntry};
use crate::error::{Result, ensure, error};
use crate::id::{Generation, ImageName, PoolName, SnapshotId, SnapshotKey};
use crate::params::{OWNER_KEYS, Strings};
use crate::resolve::id_for_existing;
use crate::store::lifecycle::Journey;
use crate::store::locks::LockedName;
use crate::store::snapshot::{chain, inventory};
use crate::store::{
    Contents, Entry, FoundSnapshot, HandBack, Record, SnapshotRecord, VolumeImage, clear_headless, lifecycle,
    remove_snapshots,
};

/// Turns a snapshot into an image of its own, as ceph-csi stores snapshots. A dry run has no lock on the holder's name.
pub(super) fn hand_back(
    run: &mut Run<'_>,
    _holder_lock: Option<&LockedName>,
    holder: &VolumeImage,
    record: SnapshotRecord,
) -> Result<()> {
    let former_id = record.id.to_string();
    let Some(mut found) = FoundSnapshot::of(holder.clone(), record)? else { return Ok(()) };
    found.opened.select(&found.rbd)?;
    make_image(run, &found, &former_id)?;
    if !run.request.dry_run {
        inventory::remove(holder, &found.record)?;
    }
    let (handle, is_done) = (handle_for(&holder.pool, &former_id).0, !run.request.dry_run);
    run.outcome.replacements.insert(former_id, Replacement { handle, attributes: Strings::new(), is_done });
    Ok(())
}

fn make_image(run: &Run<'_>, found: &FoundSnapshot, former_id: &str) -> Result<()> {
    let (FoundSnapshot { holder, record, .. }, instance) = (found, &run.backend.instance);
    let (pool, (handle, uuid)) = (&holder.pool, handle_for(&holder.pool, former_id));
    let (name, (source, source_name)) =
        (Kind::Snapshot.default_name(&uuid)?, volume::identity(holder, holder.own_record()?)?);
    let (encryption, owner) = (found.encryption(), record.owner.get(SNAPSHOT_NAMESPACE_KEY));
    // ceph-csi asks the owner's KMS.
    let owner = encryption.as_ref().map(|encryption| &encryption.tenant).or(owner);
    let entry = NewEntry {
        kind: Kind::Snapshot,
        uuid: &uuid,
        request_name: &record.request_name,
        owner: owner.map_or("", String::as_str),
        kms: encryption.as_ref().and_then(|encryption| encryption.kms.as_deref()),
        uses_fscrypt: false,
        source: Some(&source_name),
    };
    entry.ensure_name_is_free(pool, instance)?;
    let lock = (!run.request.dry_run).then(|| LockedName::take(pool, &name)).transpose()?;
    if let Some(present) = Entry::read(pool, &name)?.into_image().and_then(|image| image.record) {
        let is_meant = present.hand_back.and_then(|note| note.former_id).is_some_and(|id| id == former_id);
        ensure!(is_meant, Precondition, "image {pool}/{name} is in the way");
        return Ok(());
    }
    let keys = encryption
        .as_ref()
        .map(|encryption| keys::store_key(run, lock.as_ref(), encryption, (&found.opened, record.contents), &handle))
        .transpose()?;
    let Some(lock) = lock else { return Ok(()) };
    let mut image = clone(&lock, &name, found)?;
    entry.write(&image, instance)?;

    let (encryption, key_metadata) = keys.unzip();
    let id = id_for_existing(pool, &name, Generation::derive(&name))?;
    let key = SnapshotKey::new(instance, &record.request_name, id.token.generation);
    let adopted = SnapshotRecord::adopted(
        SnapshotId { volume: id.clone(), key },
        &record.request_name,
        name.to_string(),
        &handle,
        Some(source),
    )
    .copied(record.time(&found.opened, &found.rbd)?);
    let inherited = image.pool.metadata_under(&image.image_id, "")?.into_keys().chain(OWNER_KEYS.map(str::to_owned));
    let mut changes: MetadataChanges = inherited
        .filter(|key| !lifecycle::is_metadata_carried(key, Journey::HandBackSnapshot))
        .map(|key| (key, None))
        .collect();
    changes.extend(record.owner.iter().map(|(key, value)| (key.clone(), Some(value.clone().into()))));
    changes.extend(key_metadata.into_iter().flatten().chain(adopted.as_change()?));
    let mut new = Record::new(&name, id, &record.request_name, instance.as_str(), Strings::new());
    new.contents = Contents::Unknown;
    new.encryption = encryption;
    new.hand_back = Some(HandBack { former_id: Some(former_id.to_owned()), ..HandBack::default() });
    let own = lifecycle::carry_record(holder.own_record()?, Journey::HandBackSnapshot, new);
    lifecycle::hand_back_snapshot(&mut image, own, changes)
}

fn clone(
    lock: &LockedName,
    name: &ImageName,
    FoundSnapshot { holder, rbd, .. }: &FoundSnapshot,
) -> Result<VolumeImage> {
    let pool = lock.pool();
    match Entry::read(pool, name)? {
        Entry::Absent => _ = lock.clear_stale_name(name)?,
        Entry::Headless => clear_headless(lock, name)?,
        Entry::Image(unfinished) => {
            pool.drop_dangling_parent(&unfinished.image_id)?;
            ensure!(!unfinished.peek()?.has_data(false)?, Precondition, "{unfinished} is in the way");
            remove_snapshots(&unfinished, |snapshot| snapshot.name == name.as_str())?;
            clear_headless(lock, name)?;
        }
    }
    let data_pool =
        holder.header.data_pool.map(|number| Pool::by_number(pool.cluster(), number, pool.namespace())).transpose()?;
    let data_pool = data_pool.flatten().map(|pool| PoolName::new(pool.name())).transpose()?;
    lock.clone_image(
        (&holder.pool, &holder.name),
        rbd,
        &Layout { features: Some(Features::LAYERING), data_pool, ..Layout::default() },
    )?;
    chain::ensure_not_being_flattened(holder)?;
    let image =
        Entry::read(pool, name)?.into_image().ok_or_else(|| error!(Busy, "image {name} vanished as it was made"))?;
    Image::open(pool, &image.image_id)?.create_snapshot(name.as_str())?;
    Ok(image)
}
