//! `takeover-check`: what of a ceph-csi installation this driver cannot serve. It changes nothing.

use super::persistent_volumes::PersistentVolume;
use super::{PersistentVolumes, Scope};
use crate::config::Secrets;
use crate::error::{Kind, Result, ensure};
use crate::finding::Finding;
use crate::host::filesystem::Filesystem;
use crate::host::mapping::Mounter;
use crate::host::mount::MountOptions;
use crate::legacy::{self, VolumeRef};
use crate::progress::step;
use crate::volume::{Backend, Context, Stored};

#[derive(Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Survey {
    /// ceph-csi's volumes and snapshots.
    pub images: usize,
    pub persistent_volumes: usize,
    pub findings: Vec<Finding>,
}

pub fn takeover_check(backend: &Backend, scope: &Scope, volumes: Option<(&PersistentVolumes, &str)>) -> Result<Survey> {
    let mut survey = Survey::default();
    for (session, pool) in scope.all_pools(backend)? {
        survey.findings.extend(legacy::survey_pool(&pool, &backend.instance)?);
        for listed in pool.images() {
            let (name, id) = listed?;
            step(format_args!("checking {pool}/{name}"));
            let examined = Stored::read(&pool, &name, id).and_then(|stored| {
                stored.map_or(Ok(None), |stored| legacy::survey_image(&session, &stored, &backend.instance))
            });
            let findings = match examined {
                Err(error) if error.kind != Kind::Unavailable => {
                    Some(vec![Finding::blocker(format!("image {pool}/{name}"), error)])
                }
                other => other?,
            };
            survey.images += usize::from(findings.is_some());
            survey.findings.extend(findings.into_iter().flatten());
        }
    }
    if let Some((list, driver)) = volumes {
        let volumes = list.of_driver(driver);
        ensure!(!volumes.is_empty(), Invalid, "no PV has the driver {driver}; give ceph-csi's name with --drivername");
        survey.persistent_volumes = volumes.len();
        for volume in volumes {
            let subject = format!("PV {}", volume.name);
            step(format_args!("checking {subject}"));
            match check_volume(backend, &volume) {
                Ok(warning) => survey.findings.extend(warning.map(|message| Finding::warning(subject, message))),
                Err(refusal) => survey.findings.push(Finding::blocker(subject, refusal)),
            }
        }
    }
    survey.findings.sort();
    Ok(survey)
}

/// Fails as its staging would.
fn check_volume(backend: &Backend, volume: &PersistentVolume<'_>) -> Result<Option<&'static str>> {
    let (source, fs_type) = (volume.source, &volume.source.fs_type);
    ensure!(
        fs_type.is_empty() || Filesystem::named(fs_type).is_some(),
        Invalid,
        "fsType {fs_type} is not served; only ext4 and xfs are"
    );
    MountOptions::parse(volume.mount_options)?;
    let context = Context::parse(&source.volume_handle, source.volume_attributes.clone())?;
    if let (None, Some(VolumeRef::Legacy(handle))) =
        (context.static_location()?, VolumeRef::parse(&source.volume_handle)?)
    {
        ensure!(
            backend.has_legacy_volume(&handle, context.image_name(), &Secrets::default())?,
            NotFound,
            "its handle leads to no image; check the config and cluster-mapping.json"
        );
    }
    let options = context.node_options(None)?;
    let may_use_nbd = options.mounter == Some(Mounter::Nbd) || options.try_other_mounters;
    Ok(may_use_nbd
        .then_some("with rbd-nbd, its node needs --credentials and Linux 5.14; best drain that node for the change"))
}
