//! Follows a handle of ceph-csi's to a volume or snapshot that has been moved. It needs no journal.

use super::locate::{Located, generation_of};
use crate::cephcsi::journal::Kind;
use crate::config::Secrets;
use crate::error::Result;
use crate::id::{Handle, ImageName, Target};
use crate::session::{Backend, Session};
use crate::store::moved::{Naming, Origin, Sought};
use crate::store::{VolumeImage, snapshot_records};

/// What has been found where the handle leads.
#[derive(Clone, Copy)]
pub enum AtOrigin<'a> {
    Nothing,
    /// It may be a backup.
    Image(&'a Session, &'a VolumeImage),
    /// Only the clusters that the handle's is mapped to are asked, and `None` proves nothing.
    NoAnswer,
}

/// `name` is the image's, if the journal has told.
pub fn follow_move(
    backend: &Backend,
    (handle, kind): (&Handle, Kind),
    name: Option<&ImageName>,
    at_origin: AtOrigin<'_>,
    secrets: &Secrets,
) -> Result<Option<Located>> {
    let is_same = |other: &Option<Handle>| other.as_ref().is_some_and(|other| other.is_for_same_image(handle));
    let is_it = |image: &VolumeImage| match kind {
        Kind::Volume => Ok(is_same(&image.own_record()?.handle)),
        Kind::Snapshot => Ok(snapshot_records(image, "")?.iter().any(|record| is_same(&record.handle))),
    };
    let default = handle.uuid().map(|uuid| kind.default_name(uuid)).transpose()?;
    let has_uuid = |name: &ImageName| handle.uuid().is_some_and(|uuid| name.as_str().ends_with(uuid.as_str()));
    let certain = name.or(handle.in_tree_image());
    let by_name = certain.or(default.as_ref()).map(|name| Naming::Known(name, generation_of(name)));

    for naming in by_name.into_iter().chain(certain.is_none().then_some(Naming::Matching(&has_uuid))) {
        let sought = Sought { cluster: &handle.cluster, naming, is_it: &is_it };
        let found = match at_origin {
            AtOrigin::Nothing => find(&sought, &backend.connect(&handle.cluster, secrets)?, handle)?,
            AtOrigin::Image(session, image) => sought.find_instead_of(session, image)?,
            AtOrigin::NoAnswer => sought.find_without_origin(backend, secrets),
        };
        if let Some((session, image)) = found {
            return Ok(Some(Located { was_seen: true, ..Located::new(&session, image.pool, image.name.original()) }));
        }
    }
    Ok(None)
}

fn find(sought: &Sought<'_>, session: &Session, handle: &Handle) -> Result<Option<(Session, VolumeImage)>> {
    let open = |session: Session| match &handle.target {
        Target::Journaled(number, _) => session.pool_numbered(*number).ok()?,
        Target::InTree(name, _) => session.pool(name).ok()?,
    };
    let mut pools: Vec<_> = session.in_each_namespace().filter_map(open).collect();
    pools.retain(|pool| *pool.cluster().id() == handle.cluster && !pool.is_closed());
    sought.find(session, &Origin { pools: &pools, is_intact: !pools.is_empty() })
}
