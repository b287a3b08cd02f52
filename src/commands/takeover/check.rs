//! `takeover-check`: what of a ceph-csi installation this driver cannot serve. It changes nothing.

use super::classes::filesystem_named;
use super::survey::survey_image;
use crate::commands::Scope;
use crate::commands::kubernetes::persistent_volumes::PersistentVolume;
use crate::error::{Kind, Result, bail};
use crate::finding::Finding;
use crate::host::mapping::Mounter;
use crate::host::mount::MountOptions;
use crate::session::Backend;
use crate::store::VolumeImage;

#[derive(Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Survey {
    /// ceph-csi's volumes and snapshots.
    pub images: usize,
    pub persistent_volumes: usize,
    pub classes: usize,
    pub findings: Vec<Finding>,
}

pub fn takeover_check(backend: &Backend, scope: &Scope, volumes: Option<Vec<PersistentVolume<'_>>>) -> Result<Survey> {
    let mut survey = Survey::default();
    for (session, pool) in scope.all_pools(backend)? {
        for (name, id) in scope.track(&pool, pool.images().collect::<Result<_, _>>()?) {
            let examined = VolumeImage::read(&pool, &name, id).and_then(|image| match image {
                Some(image) if !scope.membership.excludes(&image) => survey_image(&session, &image, backend),
                _ => Ok(None),
            });
            let findings = match examined {
                Err(error) if error.kind() != Kind::Unavailable => {
                    Some(vec![Finding::blocker(format!("image {pool}/{name}"), error)])
                }
                other => other?,
            };
            survey.images += usize::from(findings.is_some());
            survey.findings.extend(findings.into_iter().flatten());
        }
    }
    if let Some(volumes) = volumes {
        survey.persistent_volumes = volumes.len();
        for volume in scope.track("PVs", volumes) {
            let subject = format!("PV {}", volume.name);

            match check_volume(backend, scope, &volume) {
                Ok(warnings) => survey.findings.extend(warnings.iter().map(|text| Finding::warning(&subject, text))),
                Err(refusal) => survey.findings.push(Finding::blocker(subject, refusal)),
            }
        }
    }
    survey.findings.sort();
    Ok(survey)
}

/// Fails as its staging would. Returns warnings.
fn check_volume(backend: &Backend, scope: &Scope, volume: &PersistentVolume<'_>) -> Result<Vec<String>> {
    filesystem_named(&volume.source.fs_type)?;
    MountOptions::parse(&volume.mount_options)?;
    let Some(image) = volume.image(backend)? else {
        bail!(NotFound, "its handle leads to no image; check the config and cluster-mapping.json")
    };
    let mut warnings = Vec::from_iter(scope.membership.warning_if_excluded(&image));
    let options = volume.context()?.node_options(None)?;
    options.encryption.as_ref().map_or(Ok(()), |encryption| backend.kms.check(&encryption.kms))?;
    let may_use_nbd = options.mounter == Some(Mounter::Nbd) || options.try_other_mounters;
    if may_use_nbd {
        let advice = "with rbd-nbd, its node needs --credentials and Linux 5.14; best drain that node for the change";
        warnings.push(advice.to_owned());
    }
    Ok(warnings)
}
