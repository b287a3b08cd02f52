//! `doctor --pvs`: finds PVs without an image, and volumes without a PV.

use std::collections::{BTreeMap, BTreeSet};

use crate::commands::Scope;
use crate::commands::kubernetes::persistent_volumes::PersistentVolume;
use crate::commands::reports::catalogue::VolumeSummary;
use crate::finding::Finding;
use crate::session::Backend;

/// Compares the PVs with the volumes in the pools.
/// `displaced` maps the ID of each moved or renamed image to the command that repairs the ID.
pub fn compare(
    backend: &Backend,
    scope: &Scope,
    pvs: Vec<PersistentVolume<'_>>,
    volumes: &[VolumeSummary],
    displaced: &BTreeMap<String, String>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut handles = BTreeSet::new();
    let mut images = BTreeSet::new();
    for pv in scope.track("PVs", pvs) {
        let subject = format!("PV {}", pv.name);
        handles.insert(pv.source.volume_handle.clone());
        match pv.image(backend) {
            Ok(Some(image)) => {
                images.insert(format!("{}/{}", image.pool, image.name));
                if let Some(text) = scope.membership.warning_if_excluded(&image) {
                    findings.push(Finding::warning(subject, text));
                }
            }
            Ok(None) => {
                let advice = match displaced.get(&pv.source.volume_handle) {
                    Some(remedy) => {
                        format!("its image has been moved or renamed by hand, or only a copy is left; run {remedy}")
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

    let has_pv = |volume: &&VolumeSummary| handles.contains(&volume.id.to_string()) || images.contains(&volume.spec());
    let own: Vec<_> = volumes.iter().filter(|volume| volume.own_instance && !volume.deleted).collect();
    let not_searched =
        |why: String| Finding::warning("PVs", format!("volumes without a PV were not looked for: {why}"));
    if let Err(error) = scope.membership.ensure_unambiguous(own.iter().map(|volume| volume.cluster_name.as_deref())) {
        findings.push(not_searched(error.message));
        return findings;
    }
    let members = own.into_iter().filter(|volume| scope.membership.includes(volume.cluster_name.as_deref()));
    let (named, orphans): (Vec<_>, Vec<_>) = members.partition(has_pv);
    // A Kubernetes cluster that has no volume yet sees only the volumes of another cluster that shares the pool.
    // Those volumes must not be reported as orphans.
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

fn orphan(volume: &VolumeSummary) -> Finding {
    let advice =
        format!("no PV names it; `rbd-csi recover --id {}` prints one, which can then be kept or deleted", volume.id);
    Finding::warning(format!("image {}", volume.spec()), advice)
}
