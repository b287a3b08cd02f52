//! A delete that finds nothing has done its job only if it has looked in the right clusters.

use crate::ceph::Pool;
use crate::cephcsi::journal::{self, Kind};
use crate::config::Secrets;
use crate::error::{self, Result};
use crate::id::{ClusterId, Handle, Target};
use crate::operations::Controller;
use crate::operations::cleanup::CleanupRequest;
use crate::resolve::strays::Missing;
use crate::resolve::{Located, absence, lookup};
use crate::session::Session;
use crate::store::markers::key::MarkerKey;
use crate::store::markers::presence;
use crate::store::{Record, VolumeImage};

/// Where a handle was looked for: one pool, in each namespace, or none if the cluster lacks it.
struct Place {
    session: Session,
    pools: Vec<Pool>,
}

/// For a handle that has led to nothing. It takes no lock, which would count as evidence next time.
pub fn confirm_absence(controller: &Controller, handle: &Handle, kind: Kind, secrets: &Secrets) -> Result<()> {
    let (mut proven, mut doubts) = (Vec::new(), Vec::new());
    let places = places_of(controller, handle, kind, secrets)?;
    for place in &places {
        let fsid = place.session.cluster.fsid()?;
        match ensure_evidence(controller, place) {
            Ok(()) => proven.push(fsid),
            Err(doubt) => doubts.push((fsid, doubt)),
        }
    }
    // After a failover, the old clusterID has the monitors of the one that it is mapped to.
    if let Some((_, doubt)) = doubts.into_iter().find(|(fsid, _)| !proven.contains(fsid)) {
        return Err(doubt.about(handle));
    }
    ensure_no_site_is_missing(controller, handle, &places, secrets).map_err(|doubt| doubt.about(handle))?;
    if kind == Kind::Volume {
        ensure_no_stray_in_places(controller, handle, &places, secrets)?;
    }
    // With no journal to lead it there, a retry would not see what an earlier try has left in the trash.
    if handle.in_tree_image().is_some() {
        places.iter().for_each(|Place { session, pools }| {
            pools.iter().for_each(|pool| controller.cleanup.request(session, pool, CleanupRequest::ScanTrash))
        });
    }
    Ok(())
}

/// For a volume whose journal entry leads to no image. The entry shows that ceph-csi has not finished a delete of it.
pub fn confirm_image_is_gone(located: &Located, handle: &Handle) -> Result<()> {
    let noted_id = located.journal.as_ref().and_then(journal::Entry::image_id);
    let is_its_unrecorded_image = |image: &VolumeImage| -> Result<bool> {
        let is_renamed = noted_id.as_ref() == Some(&image.image_id) && image.pool.is_same_as(&located.pool)?;
        Ok(is_renamed || image.name == located.name)
    };
    let missing = Missing {
        key: MarkerKey::of_handle(handle),
        origin: std::slice::from_ref(&located.pool),
        unsigned_cluster: None,
        is_its_record: &|record| has_handle(record, handle),
        is_its_name: &|name| *name == located.name,
        is_its_unrecorded_image: &is_its_unrecorded_image,
    };
    missing.ensure_no_image_is_left(&located.session)
}

/// Without a journal entry, only a record shows that an image is the volume.
fn ensure_no_stray_in_places(
    controller: &Controller,
    handle: &Handle,
    places: &[Place],
    secrets: &Secrets,
) -> Result<()> {
    let session = match places.first() {
        Some(place) => place.session.clone(),
        None => controller.backend.connect(&handle.cluster, secrets)?,
    };
    let origin: Vec<Pool> = places.iter().flat_map(|place| place.pools.clone()).collect();
    let missing = Missing {
        key: MarkerKey::of_handle(handle),
        origin: &origin,
        unsigned_cluster: origin.is_empty().then_some(&handle.cluster),
        is_its_record: &|record| has_handle(record, handle),
        is_its_name: &|name| match &handle.target {
            Target::Journaled(_, uuid) => name.as_str().ends_with(uuid.as_str()),
            Target::InTree(_, image) => name == image,
        },
        is_its_unrecorded_image: &|_| Ok(false),
    };
    missing.ensure_no_image_is_left(&session)
}

fn has_handle(record: &Record, handle: &Handle) -> bool {
    record.handle.as_ref().is_some_and(|own| own.is_for_same_image(handle))
}

/// If the handle's own pool was not among the places, the image may be in a cluster that the config lacks.
fn ensure_no_site_is_missing(
    controller: &Controller,
    handle: &Handle,
    places: &[Place],
    secrets: &Secrets,
) -> Result<()> {
    let has_own_pool = |place: &Place| *place.session.cluster.id() == handle.cluster && !place.pools.is_empty();
    let is_in_tree_snapshot = places.is_empty() && handle.in_tree_image().is_some();
    if is_in_tree_snapshot || places.iter().any(has_own_pool) {
        return Ok(());
    }
    let session = controller.backend.connect(&handle.cluster, secrets)?;
    if presence::has_been_in_cluster(&session, &MarkerKey::of_handle(handle))? {
        return Ok(());
    }
    absence::ensure_no_cluster_is_missing(&session, &handle.cluster)
}

fn places_of(controller: &Controller, handle: &Handle, kind: Kind, secrets: &Secrets) -> Result<Vec<Place>> {
    let config = &controller.backend.config;
    let place = |cluster: &ClusterId, open: &dyn Fn(&Session) -> Result<Option<Pool>>| {
        let session = controller.backend.connect(cluster, secrets)?;
        let pools = session.in_each_namespace().filter_map(|session| open(&session).transpose());
        Ok(Place { pools: pools.collect::<Result<_>>()?, session })
    };
    match &handle.target {
        Target::Journaled(number, _) => {
            let mut all = vec![(handle.cluster.clone(), *number)];
            if kind == Kind::Volume {
                all.extend(config.mapped_pools(&handle.cluster, *number)?);
            }
            all.retain(|(cluster, _)| config.cluster_ids().contains(cluster));
            all.iter().map(|(cluster, number)| place(cluster, &|session| session.pool_numbered(*number))).collect()
        }
        // There are no in-tree snapshots.
        Target::InTree(..) if kind == Kind::Snapshot => Ok(Vec::new()),
        Target::InTree(pool, _) => {
            let mut all = config.mapped_clusters(&handle.cluster)?;
            all.extend(config.cluster_ids().into_iter().filter(|known| *known == handle.cluster));
            all.iter().map(|cluster| place(cluster, &|session| session.pool(pool))).collect()
        }
    }
}

fn ensure_evidence(controller: &Controller, Place { session, pools }: &Place) -> Result<()> {
    let mut readable = Vec::new();
    for pool in pools {
        match journal::has_directory(pool, &controller.backend.instance) {
            Ok(true) => return Ok(()),
            Ok(false) => readable.push(pool.clone()),
            // The lookup has decided whether that matters.
            Err(refusal) if refusal.kind() == error::Kind::Denied => {}
            Err(error) => return Err(error),
        }
    }
    lookup::ensure_right_cluster(session, &readable)
}
