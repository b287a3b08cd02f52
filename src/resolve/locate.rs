//! From a handle of ceph-csi's to the name of its image. "Not there" is said only when every place has answered.

use super::by_name::{Wanted, locate_by_name};
use super::lookup;
use super::moved::{AtOrigin, follow_move};
use crate::ceph::{ImageId, Pool};
use crate::cephcsi::journal::{self, Kind};
use crate::config::Secrets;
use crate::error::{self, Error, Result, ensure, error};
use crate::id::{ClusterId, Generation, Handle, ImageName, PoolNumber, TEMP_SUFFIX, Target, Uuid};
use crate::progress::{name_claim, step};
use crate::session::{Backend, Session};
use crate::store::{VolumeImage, pool_marks};

/// Why a lookup can say neither where an image is nor that it is gone.
pub enum Undecided {
    /// An image has the handle's UUID in its name, but may be somebody's copy.
    Unproven(Error),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Undecided {
    fn from(cause: E) -> Self {
        Self::Failed(cause.into())
    }
}

impl Undecided {
    fn error(&self) -> Error {
        match self {
            Self::Unproven(error) | Self::Failed(error) => error.clone(),
        }
    }
}

/// A name that is provably the handle's. Its image may be gone, or unfinished.
pub struct Located {
    pub session: Session,
    pub pool: Pool,
    pub name: ImageName,
    pub journal: Option<journal::Entry>,
    /// Why an earlier cluster could not be asked, if the image is in a mapped one.
    pub unanswered: Option<Error>,
    /// The image that the lookup has chosen. A copy may have the same name, or the name of its tombstone.
    pub(super) image_id: Option<ImageId>,
}

impl Located {
    pub fn from_journal(session: &Session, entry: journal::Entry) -> Result<Self> {
        let located = Self::new(session, entry.pool.clone(), entry.image()?);
        Ok(Self { journal: Some(entry), ..located })
    }

    pub fn new(session: &Session, pool: Pool, name: ImageName) -> Self {
        Self { session: session.within(pool.namespace()), pool, name, journal: None, unanswered: None, image_id: None }
    }

    /// The image, or its tombstone.
    pub fn read(&self) -> Result<Option<VolumeImage>> {
        let is_chosen = |image: &VolumeImage| self.image_id.as_ref().is_none_or(|id| *id == image.image_id);
        let found = self.candidates()?.into_iter().find(is_chosen);
        let may_have_left =
            found.is_none() && self.image_id.is_some() && !pool_marks::forwarding_markers(&self.pool)?.is_empty();
        ensure!(!may_have_left, Busy, "image {}/{} has just been moved or deleted; retry", self.pool, self.name);
        found.iter().filter_map(VolumeImage::claim).for_each(name_claim);
        Ok(found)
    }

    /// The images under the name and under the name of its tombstone. It stops at the original.
    fn candidates(&self) -> Result<Vec<VolumeImage>> {
        lookup::candidates_named(&self.pool, &self.name, Generation::derive(&self.name), |_| true)
    }

    pub fn temp_name(&self) -> Result<ImageName> {
        ImageName::new(&format!("{}{TEMP_SUFFIX}", self.name))
    }
}

/// `named` is the image that the volume's attributes name, if there are any.
pub fn locate_handle(
    backend: &Backend,
    handle: &Handle,
    kind: Kind,
    named: Option<&str>,
    secrets: &Secrets,
) -> Result<Option<Located>> {
    try_locate(backend, handle, kind, named, secrets).map_err(|undecided| undecided.error())
}

pub fn try_locate(
    backend: &Backend,
    handle: &Handle,
    kind: Kind,
    named: Option<&str>,
    secrets: &Secrets,
) -> Result<Option<Located>, Undecided> {
    let follow = |name: Option<&ImageName>, at_origin: AtOrigin<'_>| {
        follow_move(backend, (handle, kind), name, at_origin, secrets)
    };
    match locate_unmoved(backend, handle, kind, named, secrets) {
        Ok(Some(located)) => {
            let images = located.candidates()?;
            let at_origin = if images.is_empty() { AtOrigin::Nothing } else { AtOrigin::Images(&located, &images) };
            match follow(Some(&located.name), at_origin)? {
                Some(found) if images.iter().any(|image| found.image_id.as_ref() == Some(&image.image_id)) => {
                    Ok(Some(Located { image_id: found.image_id, ..located }))
                }
                Some(found) => Ok(Some(found)),
                None => Ok(Some(located)),
            }
        }
        Ok(None) => Ok(follow(None, AtOrigin::Nothing)?),
        Err(undecided) => {
            // A clusterID that the config lacks has a stand-in, which is among those that it is mapped to.
            let is_silent = undecided.error().kind() == error::Kind::Unavailable;
            follow(None, if is_silent { AtOrigin::NoAnswer } else { AtOrigin::Refused })
                .ok()
                .flatten()
                .map(Some)
                .ok_or(undecided)
        }
    }
}

/// Where the handle itself leads.
fn locate_unmoved(
    backend: &Backend,
    handle: &Handle,
    kind: Kind,
    named: Option<&str>,
    secrets: &Secrets,
) -> Result<Option<Located>, Undecided> {
    let (number, uuid) = match &handle.target {
        Target::Journaled(number, uuid) => (*number, uuid),
        Target::InTree(..) if kind == Kind::Snapshot => return Ok(None),
        Target::InTree(pool, name) => {
            return Ok(locate_by_name(backend, &handle.cluster, &Wanted { pool, name, context: None }, secrets)?);
        }
    };
    let look = |cluster: &ClusterId, number: PoolNumber| -> Result<_, Undecided> {
        // A pool's number means nothing at another site.
        backend.config.listed_cluster(cluster)?;
        let session = backend.connect(cluster, secrets)?;
        let (mut pools, mut refusal) = (Vec::new(), None);
        for pool in session.in_each_namespace().filter_map(|session| session.pool_numbered(number).transpose()) {
            let pool = pool?;
            match journal::Entry::read(&pool, kind, uuid) {
                Ok(Some(entry)) => return Ok(Some(Located::from_journal(&session, entry)?)),
                Ok(None) => pools.push(pool),
                Err(error) if error.kind() == error::Kind::Denied => refusal = Some(error),
                Err(error) => return Err(error.into()),
            }
        }
        let mut is_its_namespace = false;
        for pool in pools {
            if let Some(name) = name_without_journal(&pool, handle, (kind, uuid), named)? {
                return Ok(Some(Located::new(&session, pool, name)));
            }
            is_its_namespace |= refusal.is_some() && journal::has_directory(&pool, &backend.instance)?;
        }
        // A user may be confined to the one of two namespaces that ceph-csi has worked in.
        refusal.filter(|_| !is_its_namespace).map_or(Ok(None), |refusal| Err(refusal.into()))
    };

    let mut outcome = look(&handle.cluster, number);
    if kind == Kind::Volume && !matches!(outcome, Ok(Some(_))) {
        // After a failover the config may lack the cluster that the handle names, which is no silence.
        let is_configured = backend.config.cluster_ids().contains(&handle.cluster);
        let mut unanswered = outcome.as_ref().err().filter(|_| is_configured).map(Undecided::error);
        let mapped = backend.config.mapped_pools(&handle.cluster, number)?;
        if !is_configured && !mapped.is_empty() {
            outcome = Ok(None);
        }
        for (cluster, number) in mapped {
            match look(&cluster, number) {
                Ok(Some(found)) => return Ok(Some(Located { unanswered, ..found })),
                other => {
                    unanswered = unanswered.or(other.as_ref().err().map(Undecided::error));
                    outcome = outcome.and(other);
                }
            }
        }
    }
    outcome
}

pub fn locate_and_read(
    backend: &Backend,
    handle: &Handle,
    kind: Kind,
    named: Option<&str>,
    secrets: &Secrets,
) -> Result<Option<(Located, VolumeImage)>> {
    let Some(located) = locate_handle(backend, handle, kind, named, secrets)? else { return Ok(None) };
    Ok(located.read()?.map(|image| (located, image)))
}

/// Mirroring carries an image to another site, but not the journal.
fn name_without_journal(
    pool: &Pool,
    handle: &Handle,
    (kind, uuid): (Kind, &Uuid),
    named: Option<&str>,
) -> Result<Option<ImageName>, Undecided> {
    let default = kind.default_name(uuid)?;
    if pool.image_id(&default)?.is_some() {
        return Ok(Some(default));
    }
    if journal::Entry::read(pool, kind.other(), uuid)?.is_some() {
        return Ok(None);
    }
    step(format_args!("listing the images of pool {pool}"));
    let (of_other_kind, mut unproven) = (kind.other().default_name(uuid)?, None);
    for entry in pool.images() {
        let (listed, id) = entry?;
        let original = listed.original();
        let name = original.as_str().strip_suffix(TEMP_SUFFIX).unwrap_or(original.as_str());
        if !name.ends_with(uuid.as_str()) || name == of_other_kind.as_str() {
            continue;
        }
        let adopted_as = VolumeImage::read(pool, &listed, id)?.and_then(|image| image.record?.handle);
        let is_adopted = kind == Kind::Volume && adopted_as.is_some_and(|other| other.is_for_same_image(handle));
        if name == default.as_str() || Some(name) == named || is_adopted {
            return Ok(Some(ImageName::new(name)?));
        }
        unproven = unproven.or((name == listed.as_str()).then_some(listed));
    }
    if let Some(name) = unproven {
        return Err(Undecided::Unproven(error!(
            Precondition,
            "ceph-csi's journal lacks {handle}, so nothing proves that it is image {pool}/{name}; \
             if it is, stage the volume once, and otherwise rename that image"
        )));
    }
    Ok(None)
}
