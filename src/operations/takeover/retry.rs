//! Creates that ceph-csi began, and whose retries come here. What it has finished is returned
//! under its handle, which the caller may have seen. The rest is cleared away.

use super::delete::{discard, discard_remains};
use super::remains::Remains;
use crate::ceph::{Image, Pool, SnapshotKind};
use crate::cephcsi::journal::{self, Kind, Reservation};
use crate::error::{self, Error, Result, bail, ensure};
use crate::id::{Handle, Reference, TEMP_SUFFIX};
use crate::operations::Controller;
use crate::operations::cleanup::CleanupRequest;
use crate::operations::creation::create::CreateRequest;
use crate::operations::creation::owner::Owner;
use crate::operations::volume::describe::{Volume, describe_volume};
use crate::progress::step;
use crate::resolve;
use crate::resolve::{Located, adopt_snapshot, adopt_volume, finishing};
use crate::session::Session;
use crate::store::locks::LockedName;
use crate::store::{ContentSource, Entry, Snapshot, VolumeImage, lifecycle, remove_snapshots};

struct Begun {
    kind: Kind,
    reservation: Reservation,
    handle: Handle,
    located: Located,
    image: Option<VolumeImage>,
}

pub fn begun_volume(
    controller: &Controller,
    session: &Session,
    pool: &Pool,
    request: &CreateRequest,
) -> Result<Option<Volume>> {
    let look = |session: Session| {
        let is_own = session.access.cluster.namespace == *pool.namespace();
        let pool = if is_own { Some(pool.clone()) } else { session.pool_numbered(pool.number())? };
        match pool.map_or(Ok(None), |pool| find_begun(controller, &session, &pool, Kind::Volume, &request.name)) {
            // With this user, ceph-csi cannot have begun anything there.
            Err(refusal) if refusal.kind() == error::Kind::Denied && !is_own => Ok(None),
            found => found,
        }
    };
    let Some(begun) = session.in_each_namespace().find_map(|session| look(session).transpose()).transpose()? else {
        return Ok(None);
    };
    if let Some(image) = &begun.image
        && is_finished_volume(&begun.located, image)?
    {
        let image = adopt_volume(&controller.backend, &begun.located, image.clone(), &begun.handle)?;
        return complete(controller, image, request).map(Some);
    }
    if let Some(ContentSource::Volume(source @ Reference::CephCsi(_))) = &request.source {
        let (_, source) = resolve::require_or_adopt(&controller.backend, source, None, &request.secrets)?;
        remove_snapshot_named(&source, &format!("{}{TEMP_SUFFIX}", begun.located.name))?;
    }
    clear_begun(controller, &begun).map(|()| None)
}

/// Returns the snapshot that ceph-csi has made for this request name, if there is one.
pub fn begun_snapshot(
    _source_lock: &LockedName,
    controller: &Controller,
    session: &Session,
    source: &VolumeImage,
    name: &str,
) -> Result<Option<Snapshot>> {
    let Some(handle) = &source.own_record()?.handle else { return Ok(None) };
    // The snapshot's key is in the pool that has its volume's.
    let entry = handle.uuid().map(|uuid| journal::Entry::read(&source.pool, Kind::Volume, uuid)).transpose()?.flatten();
    let pool = entry.map(|entry| entry.directory_pool(session)).transpose()?.flatten();
    let Some(begun) = find_begun(controller, session, pool.as_ref().unwrap_or(&source.pool), Kind::Snapshot, name)?
    else {
        return Ok(None);
    };
    let of = begun.located.journal.as_ref().and_then(journal::Entry::source);
    ensure!(
        of.is_none_or(|of| of == source.name.original().as_str()),
        Conflict,
        "a snapshot named {name:?} exists, of another volume; use another name"
    );
    remove_snapshot_named(source, begun.located.name.as_str())?;
    if let Some(image) = &begun.image
        && image.pool.has_snapshots(&image.image_id)?
        && let Some(id) = adopt_snapshot(&controller.backend, &begun.located, image.clone(), &begun.handle)?
        && let Some(found) = finishing::find_snapshot(session, &id)?
    {
        return found.describe().map(Some);
    }
    clear_begun(controller, &begun).map(|()| None)
}

fn find_begun(
    controller: &Controller,
    session: &Session,
    pool: &Pool,
    kind: Kind,
    name: &str,
) -> Result<Option<Begun>> {
    let Some(reservation) = Reservation::read(pool, kind, &controller.backend.instance, name)? else { return Ok(None) };
    let Some(entry) = reservation.entry(session)? else { return reservation.remove().map(|()| None) };
    ensure!(
        entry.request_name().is_none_or(|own| own == name),
        Precondition,
        "ceph-csi's journal in pool {pool} leads from {name:?} to the entry of another request"
    );
    let handle = Handle::new(session.cluster.id(), entry.pool.number(), &entry.uuid);
    let located = Located::from_journal(session, entry)?;
    let image = Entry::read(&located.pool, &located.name)?.into_image();
    Ok(Some(Begun { kind, reservation, handle, located, image }))
}

/// The reservation goes last, since the retry starts from it.
fn clear_begun(controller: &Controller, Begun { kind, reservation, located, image, .. }: &Begun) -> Result<()> {
    let clear = || {
        if is_complete(located) {
            let remains = Remains::find(controller, located, *kind, image.as_ref())?;
            remains.keep_proof(located)?;
            discard(controller, located, &located.name, None)?;
            discard_remains(controller, located, remains)?;
        } else {
            // Nobody has been told these names.
            discard(controller, located, &located.name, None)?;
            discard(controller, located, &located.temp_name()?, None)?;
            controller.cleanup.request(&located.session, &located.pool, CleanupRequest::ScanTrash);
        }
        located.journal.as_ref().map_or(Ok(()), journal::Entry::remove_object)?;
        reservation.remove()
    };
    clear().map_err(Error::after_write)
}

/// ceph-csi grows a copy after it has noted its image.
fn complete(controller: &Controller, mut image: VolumeImage, request: &CreateRequest) -> Result<Volume> {
    image.ensure_not_deleted()?;
    if let Some(reason) = Owner::of(&request.class, &controller.settings).objection_to(&image)? {
        bail!(Conflict, "a volume named {:?} exists, but {reason}; use another name", request.name);
    }
    let size = image.capacity();
    if request.source.is_some() && size < request.range.required() {
        step(format_args!("growing {image}"));
        image.header.size =
            request.range.choose_for_copy(size, 0, Some(image.header.object_size))? + (image.header.size - size);
        Image::open(&image.pool, &image.image_id)?.grow(image.header.size)?;
    }
    // ceph-csi ignores limit_bytes.
    ensure!(
        image.capacity() >= request.range.required(),
        Conflict,
        "a volume named {:?} exists, but it has {size} bytes; use another name",
        request.name
    );
    ensure!(
        image.encryption().is_some() == request.class.node.encryption.is_some(),
        Conflict,
        "a volume named {:?} exists, but differs in being encrypted; use another name",
        request.name
    );
    let mut here = request.class.placements.clone();
    here.retain(|placement| placement.pool.as_str() == image.pool.name());
    let (placement, topology) = request.topology.choose(&here)?;
    lifecycle::note_create_request(&mut image, request.class.kept_in(placement), request.source.clone(), topology)?;
    if !request.limits.is_empty() {
        lifecycle::set_limits(&mut image, request.limits.clone())?;
    }
    describe_volume(&image)
}

fn is_complete(located: &Located) -> bool {
    located.journal.as_ref().and_then(journal::Entry::image_id).is_some()
}

/// The journals of old releases lack the image's ID, so any sign of use counts as well.
fn is_finished_volume(located: &Located, image: &VolumeImage) -> Result<bool> {
    if image.record.is_some() {
        return Ok(!image.state().is_retired());
    }
    if is_complete(located) {
        return Ok(true);
    }
    image.pool.drop_dangling_parent(&image.image_id)?;
    let opened = image.peek()?;
    Ok(!opened.snapshots()?.is_empty() || opened.has_data(false)?)
}

fn remove_snapshot_named(source: &VolumeImage, name: &str) -> Result<()> {
    remove_snapshots(source, |snapshot| snapshot.kind == SnapshotKind::User && snapshot.name == name)
}
