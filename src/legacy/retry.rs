//! Creates that ceph-csi began, and whose retries come here. What it has finished is returned
//! under its handle, which the caller may have seen. The rest is cleared away.

use super::handle::{Handle, Reference, TEMP_SUFFIX};
use super::journal::{self, Kind, Reservation};
use super::locate::Located;
use crate::ceph::{Image, Pool, SnapshotKind};
use crate::error::{Error, Result, ensure};
use crate::progress::step;
use crate::snapshot::{Snapshot, remove_snapshots};
use crate::volume::record::Record;
use crate::volume::{ContentSource, CreateRequest, Entry, Session, State, Stored, Volume, Volumes};

struct Begun {
    reservation: Reservation,
    handle: Handle,
    located: Located,
    image: Option<Stored>,
}

impl Volumes {
    pub fn begun_volume(&self, session: &Session, pool: &Pool, request: &CreateRequest) -> Result<Option<Volume>> {
        let Some(begun) = self.begun(session, pool, Kind::Volume, &request.name)? else { return Ok(None) };
        if let Some(stored) = &begun.image
            && is_finished_volume(&begun.located, stored)?
        {
            let stored = self.backend.adopt_volume(&begun.located, stored.clone(), &begun.handle)?;
            return self.complete(stored, request).map(Some);
        }
        if let Some(ContentSource::Volume(source @ Reference::Legacy(_))) = &request.source {
            let (_, source) = self.backend.live_volume(source, None, &request.secrets)?;
            remove_snapshot_named(&source, &format!("{}{TEMP_SUFFIX}", begun.located.name))?;
        }
        self.clear(&begun).map(|()| None)
    }

    /// Call it under the source's lock.
    pub fn begun_snapshot(&self, session: &Session, source: &Stored, name: &str) -> Result<Option<Snapshot>> {
        let Some(handle) = &source.own_record()?.handle else { return Ok(None) };
        // The snapshot's key is in the pool that has its volume's.
        let entry =
            handle.uuid().map(|uuid| journal::Entry::read(&source.pool, Kind::Volume, uuid)).transpose()?.flatten();
        let pool = entry.map(|entry| entry.directory_pool(session)).transpose()?.flatten();
        let Some(begun) = self.begun(session, pool.as_ref().unwrap_or(&source.pool), Kind::Snapshot, name)? else {
            return Ok(None);
        };
        let of = begun.located.journal.as_ref().and_then(journal::Entry::source);
        ensure!(
            of.is_none_or(|of| of == source.name.original().as_str()),
            Conflict,
            "a snapshot named {name:?} exists, of another volume; use another name"
        );
        remove_snapshot_named(source, begun.located.name.as_str())?;
        if let Some(stored) = &begun.image
            && stored.pool.has_snapshots(&stored.image_id)?
            && let Some(id) = self.backend.adopt_snapshot(&begun.located, stored.clone(), &begun.handle)?
            && let Some(found) = session.snapshot(&id)?
        {
            return found.describe().map(Some);
        }
        self.clear(&begun).map(|()| None)
    }

    fn begun(&self, session: &Session, pool: &Pool, kind: Kind, name: &str) -> Result<Option<Begun>> {
        let Some(reservation) = Reservation::read(pool, kind, &self.backend.instance, name)? else { return Ok(None) };
        let Some(entry) = reservation.entry(session)? else { return reservation.remove().map(|()| None) };
        ensure!(
            entry.request_name().is_none_or(|own| own == name),
            Precondition,
            "ceph-csi's journal in pool {pool} leads from {name:?} to the entry of another request"
        );
        let handle = Handle::new(session.cluster.id(), entry.pool.number(), &entry.uuid);
        let located = Located::from_journal(session, entry)?;
        let image = Entry::read(&located.pool, &located.name)?.into_image();
        Ok(Some(Begun { reservation, handle, located, image }))
    }

    /// The reservation goes last, since the retry starts from it.
    fn clear(&self, Begun { reservation, located, .. }: &Begun) -> Result<()> {
        let clear = || {
            self.discard(located, &located.name)?;
            self.discard(located, &located.temp_name()?)?;
            located.journal.as_ref().map_or(Ok(()), journal::Entry::remove_object)?;
            reservation.remove()
        };
        clear().map_err(Error::unsettled)
    }

    /// ceph-csi grows a copy after it has noted its image.
    fn complete(&self, mut stored: Stored, request: &CreateRequest) -> Result<Volume> {
        stored.ensure_not_deleted()?;
        let size = stored.capacity();
        if request.source.is_some() && size < request.range.required() {
            step(format_args!("growing {stored}"));
            stored.header.size =
                request.range.choose_for_copy(size, Some(stored.header.object_size))? + (stored.header.size - size);
            Image::open(&stored.pool, &stored.image_id)?.grow(stored.header.size)?;
        }
        // ceph-csi ignores limit_bytes.
        ensure!(
            stored.capacity() >= request.range.required(),
            Conflict,
            "a volume named {:?} exists, but it has {size} bytes; use another name",
            request.name
        );
        ensure!(
            stored.encryption().is_some() == request.class.node.encryption.is_some(),
            Conflict,
            "a volume named {:?} exists, but differs in being encrypted; use another name",
            request.name
        );
        let mut here = request.class.placements.clone();
        here.retain(|placement| placement.pool.as_str() == stored.pool.name());
        let (placement, topology) = request.topology.choose(&here)?;
        let (parameters, source) = (request.class.kept_in(placement), request.source.clone());
        stored.commit(Record { parameters, source, topology, ..stored.own_record()?.clone() })?;
        if !request.limits.is_empty() {
            stored.set_limits(request.limits.clone())?;
        }
        stored.volume()
    }
}

/// The journals of old releases lack the image's ID, so any sign of use counts as well.
fn is_finished_volume(located: &Located, stored: &Stored) -> Result<bool> {
    if let Some(state) = stored.state() {
        return Ok(state != State::Discarded);
    }
    if located.journal.as_ref().is_some_and(journal::Entry::is_complete) {
        return Ok(true);
    }
    stored.pool.drop_dangling_parent(&stored.image_id)?;
    let image = stored.peek()?;
    Ok(!image.snapshots()?.is_empty() || image.has_data(false)?)
}

fn remove_snapshot_named(source: &Stored, name: &str) -> Result<()> {
    remove_snapshots(source, |snapshot| snapshot.kind == SnapshotKind::User && snapshot.name == name)
}
