//! The end of a move. One write decides it: that of the source's record, which from then on names the copy.
//!
//! What follows needs no data to be copied, and whoever meets such a record does it, so a mover that dies keeps nobody
//! from the volume. Under the locks on the name in both pools, in this order:
//!
//! 1. Rename the source, which frees the name if the pool is the same.
//! 2. Give the copy the nodes that the volume is published to, and then the volume's name. Under that name it is known
//!    to be the volume without the source.
//! 3. Note that in the source's record, which allows its removal.
//! 4. Write the copy's record, after which it is served.

use rustix::io::Errno;

use super::location::{Arrival, Departure, Home};
use crate::ceph::{CephError, ImageId, Pool};
use crate::error::{Error, Result, ensure, error};
use crate::fail_point;
use crate::id::ImageName;
use crate::progress::{poll, step};
use crate::session::Session;
use crate::store::locks::{CutoverLock, LOCK_TIMEOUT, LockedName, MappingLock};
use crate::store::markers::presence;
use crate::store::nodes::attachments;
use crate::store::nodes::users::occupants;
use crate::store::volume::image::VolumeImage;
use crate::store::{State, lifecycle};

/// One name, locked in the pool that a volume leaves and in the one that it goes to.
pub struct BothNames {
    source: LockedName,
    /// `None` if the pool is the same.
    target: Option<LockedName>,
}

impl BothNames {
    pub fn take(source: &Pool, target: &Pool, name: &ImageName) -> Result<Self> {
        let lock = LockedName::take(source, name)?;
        let other = (!source.is_same_as(target)?).then(|| LockedName::take(target, name)).transpose()?;
        Ok(Self { source: lock, target: other })
    }

    fn target(&self) -> &LockedName {
        self.target.as_ref().unwrap_or(&self.source)
    }
}

/// For a node that is about to map the image. Says whether the volume has left it meanwhile.
pub fn await_cutover(source: &VolumeImage) -> Result<bool> {
    if Home::awaiting(source).is_none() {
        return Ok(false);
    }
    step(format_args!("waiting for the move of {source}"));
    fail_point::named("stage.awaits_move");
    let is_over = || {
        let is_asked = CutoverLock::is_held(&source.pool, &source.image_id)?;
        let has_users = || occupants(source, &source.peek()?).map(|occupants| occupants.is_some());
        // An image that has gone cannot be opened.
        Result::<_>::Ok((!is_asked || has_users().unwrap_or(true)).then_some(()))
    };
    let is_over = poll(LOCK_TIMEOUT, is_over)?.is_some();
    ensure!(is_over, Busy, "{source} is being moved, and its last changes are being copied; retry");
    let _mapping_lock = MappingLock::take(&source.pool, &source.image_id)?;
    Ok(source.reread()?.is_none())
}

/// Makes `copy` the volume. No node may be using the source, and `copy` must have all of the source's data. Fails if the
/// source's record has changed since it was read. The source stays in the trash until `retained_until`.
pub fn decide(
    locks: &BothNames,
    _mapping_lock: &MappingLock,
    mut source: VolumeImage,
    copy: &VolumeImage,
    retained_until: Option<u64>,
) -> Result<VolumeImage> {
    presence::prepare_to_leave(&source)?;
    fail_point::named("move.decide");
    lifecycle::cut_over(&mut source, copy, retained_until)?;
    fail_point::named("move.decided");
    land_locked(locks, &source)
}

/// Whether the image shows that a move has been decided, and has not come to its end.
pub fn is_underway(image: &VolumeImage) -> bool {
    image.state() == State::CutoverSource || has_arrived(image)
}

/// The same for a name whose volume is not known, once its source has been renamed.
pub fn is_underway_for(pool: &Pool, name: &ImageName) -> Result<bool> {
    for (listed, id) in
        pool.images_after(name.as_str())?.into_iter().take_while(|(listed, _)| listed.starts_with(name.as_str()))
    {
        let image =
            ImageName::new(&listed).ok().map(|listed| VolumeImage::read(pool, &listed, id)).transpose()?.flatten();
        if image.is_some_and(|image| image.name.original() == *name && is_underway(&image)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn has_arrived(copy: &VolumeImage) -> bool {
    let is_at_home =
        copy.record.as_ref().and_then(|record| record.home.as_ref()).is_some_and(|home| home.is(&copy.pool));
    is_at_home && !copy.name.is_arriving() && copy.arrival().is_some_and(|arrival| arrival.state.is_some())
}

/// Takes the source or the copy, with its session. Returns the volume.
pub fn finish(session: &Session, image: &VolumeImage) -> Result<(Session, VolumeImage)> {
    if let Some(Arrival { from, .. }) = image.arrival() {
        let source =
            from.home.open(session)?.map(|pool| VolumeImage::numbered(&pool, &from.image_id())).transpose()?.flatten();
        let volume = match source.filter(is_underway) {
            Some(source) => land_locked(&BothNames::take(&source.pool, &image.pool, &image.name)?, &source)?,
            None => activate(&LockedName::take(&image.pool, &image.name)?, &image.image_id)?,
        };
        return Ok((session.within(image.pool.namespace()), volume));
    }
    let home = &departure_of(image)?.to.home;
    let session = session.in_cluster(&home.cluster()?)?;
    let pool = home.open(&session)?.ok_or_else(|| copy_is_lost(image, home))?;
    let volume = land_locked(&BothNames::take(&image.pool, &pool, &image.name)?, image)?;
    Ok((session.within(pool.namespace()), volume))
}

fn land_locked(locks: &BothNames, departed: &VolumeImage) -> Result<VolumeImage> {
    step(format_args!("finishing the move of {departed}"));
    let to = &departure_of(departed)?.to;
    if let Some(mut source) = VolumeImage::numbered(&departed.pool, &departed.image_id)?.filter(is_underway) {
        let copy = VolumeImage::numbered(locks.target().pool(), &to.image_id())?;
        let mut copy = copy.filter(|copy| copy.arrival().is_some()).ok_or_else(|| copy_is_lost(&source, &to.home))?;
        let record = source.own_record()?.clone();
        let (name, generation) = (ImageName::new(&record.image)?, record.id.token.generation);
        match rename(&locks.source, &mut source, &name, &name.departed(generation)) {
            // A full pool refuses a rename, and is a good reason to leave.
            Err(cause) if locks.target.is_some() && matches!(cause.errno, Errno::DQUOT | Errno::NOSPC) => {}
            renamed => renamed?,
        }
        attachments::carry_over(&source, &copy)?;
        let name = ImageName::new(&copy.own_record()?.image)?;
        rename(locks.target(), &mut copy, &name.arriving(generation), &name)?;
        lifecycle::release_move_source(&mut source)?;
    }
    fail_point::named("move.landed");
    activate(locks.target(), &to.image_id())
}

fn activate(lock: &LockedName, id: &ImageId) -> Result<VolumeImage> {
    let changed = || error!(Busy, "the volume has just been moved or deleted; retry");
    let mut copy = VolumeImage::numbered(lock.pool(), id)?.ok_or_else(changed)?;
    if has_arrived(&copy) {
        lifecycle::activate_move_target(&mut copy)?;
    }
    Some(copy).filter(VolumeImage::is_where_its_id_leads).ok_or_else(changed)
}

/// It can be repeated.
fn rename(lock: &LockedName, image: &mut VolumeImage, old: &ImageName, new: &ImageName) -> Result<(), CephError> {
    if image.name != *new {
        lock.clear_stale_name(new)?;
        lock.rename_image(&image.name, new)?;
        image.name = new.clone();
    }
    lock.clear_stale_name(old).map(drop)
}

fn departure_of(image: &VolumeImage) -> Result<&Departure> {
    image.departure().ok_or_else(|| error!(Internal, "{image} has not been moved"))
}

fn copy_is_lost(source: &VolumeImage, home: &Home) -> Error {
    error!(
        Precondition,
        "{source} was being moved to {home}, and its copy there is gone; to keep its data, give it another name and import it"
    )
}
