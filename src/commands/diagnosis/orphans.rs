//! `doctor --pvs`: PVs without an image, and volumes without a PV.

use std::collections::{BTreeMap, BTreeSet};

use crate::commands::Scope;
use crate::commands::kubernetes::persistent_volumes::PersistentVolume;
use crate::commands::reports::catalogue::Summary;
use crate::finding::Finding;
use crate::session::Backend;

pub fn compare(
    backend: &Backend,
    scope: &Scope,
    pvs: Vec<PersistentVolume<'_>>,
    volumes: &[Summary],
    displaced: &BTreeMap<String, String>,
) -> Vec<Finding> {
    let (mut findings, mut handles, mut images) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for pv in scope.track("PVs", pvs) {
        let subject = format!("PV {}", pv.name);
        handles.insert(pv.source.volume_handle.clone());
        match pv.image(backend) {
            Ok(Some(image)) => {
                images.insert(format!("{}/{}", image.pool, image.name));
                findings
                    .extend(scope.membership.warning_if_excluded(&image).map(|text| Finding::warning(subject, text)));
            }
            Ok(None) => {
                let advice = match displaced.get(&pv.source.volume_handle) {
                    Some(cure) => {
                        format!("its image has been moved or renamed by hand, or only a copy is left; run {cure}")
                    }
                    None => {
                        "its image is gone; try `rbd-csi undelete` with its handle, or else delete the PV".to_owned()
                    }
                };
                findings.push(Finding::blocker(subject, advice));
            }
            Err(error) => findings.push(Finding::blocker(subject, error)),
        }
    }
    let has_pv = |volume: &&Summary| handles.contains(&volume.id.to_string()) || images.contains(&volume.spec());
    let own: Vec<_> = volumes.iter().filter(|volume| volume.own_instance && !volume.deleted).collect();
    let not_searched =
        |why: String| Finding::warning("PVs", format!("volumes without a PV were not looked for: {why}"));
    if let Err(error) = scope.membership.ensure_clear(own.iter().map(|volume| volume.cluster_name.as_deref())) {
        findings.push(not_searched(error.message));
        return findings;
    }
    let members = own.into_iter().filter(|volume| scope.membership.admits(volume.cluster_name.as_deref()));
    let (named, orphans): (Vec<_>, Vec<_>) = members.partition(has_pv);
    // A cluster that has no volume yet sees only its neighbour's.
    if let Some(name) = orphans.first().and_then(|volume| volume.cluster_name.as_ref())
        && named.is_empty()
        && !scope.membership.is_chosen()
    {
        findings.push(not_searched(format!("all are those of the cluster {name:?}; give --clustername")));
        return findings;
    }
    findings.extend(orphans.into_iter().map(orphan));
    findings
}

fn orphan(volume: &Summary) -> Finding {
    let advice =
        format!("no PV names it; `rbd-csi recover --id {}` prints one, which can then be kept or deleted", volume.id);
    Finding::warning(format!("image {}", volume.spec()), advice)
}
