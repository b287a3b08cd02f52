//! The steps for an installation from ceph-csi's chart or manifests.
//!
//! Its Helm release is upgraded to our chart. So none is left whose uninstall would delete the config or the classes.

use super::installation::Installation;
use super::values::chart_values;
use super::{ImageReference, Plan, command};
use crate::error::Result;

const VALUES: &str = "rbd-csi-values.json";
const SAVED: &str = "ceph-csi-values.yaml";

pub fn plan(installation: &Installation<'_>, image: &ImageReference, chart: &str) -> Result<Plan> {
    let mut plan = Plan::default();
    let values = chart_values(installation, image, &mut plan.notes)?;
    plan.files.push((VALUES, values));
    let (namespace, release) = (installation.namespace, installation.helm_release());
    if let Some(release) = release {
        let get = |what| command(&["helm", "get", what, release, "--namespace", namespace]);
        // A second run would find our chart's.
        let once = |commands: String| [format!("test -e {SAVED} || {commands}")];
        plan.step(
            "Have Helm keep ceph-csi's objects, such as its config, Secret and classes.",
            once(get("manifest") + " | kubectl annotate --overwrite --filename - helm.sh/resource-policy=keep"),
        );
        plan.step(
            "Save its values, for the way back.",
            once(format!("(umask 077; {} --output yaml >{SAVED}.part && mv {SAVED}.part {SAVED})", get("values"))),
        );
    }
    let workloads = [&installation.controller, &installation.node].map(|workload| workload.reference());
    plan.step(
        "Stop ceph-csi. Volumes stay mounted.",
        [command(&["kubectl", "delete", "--namespace", namespace, &workloads[0], &workloads[1]])
            + " --cascade=foreground --ignore-not-found"],
    );
    let install: &[&str] = match &release {
        Some(release) => &["helm", "upgrade", release, chart, "--reset-values"],
        None => &["helm", "upgrade", "--install", "rbd-csi", chart],
    };
    plan.step(
        "Start rbd-csi.",
        [command(&[install, &["--namespace", namespace, "--values", VALUES, "--wait"]].concat())],
    );
    Ok(plan)
}
