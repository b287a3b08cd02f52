//! The steps under ceph-csi-operator, which Rook uses. The RBD driver gets an image set of its own, so CephFS keeps its image.
//!
//! The nodes and the controller may change in any order. But two controllers must not overlap: ceph-csi's would delete
//! a volume from under a snapshot that ours has just taken.

use serde_json::{Value, json};

use super::installation::Installation;
use super::{ImageReference, Plan, command};
use crate::commands::kubernetes::objects::strings_of;
use crate::error::{Result, error};

const IMAGES: &str = "rbd-csi-images.json";
const PATCH: &str = "rbd-csi-patch.json";
const WAY_BACK: &str = "ceph-csi-patch.json";

pub fn plan(installation: &Installation<'_>, image: &ImageReference) -> Result<Plan> {
    let Installation { objects, driver, namespace, node, controller } = installation;
    let missing =
        |what: &str| error!(NotFound, "{what} is not among the objects; get drivers.csi.ceph.io and configmaps too");
    let spec =
        &objects.find("Driver", namespace, driver).ok_or_else(|| missing(&format!("the Driver {driver}")))?["spec"];
    let mut images = match spec["imageSet"]["name"].as_str().filter(|name| !name.is_empty()) {
        Some(name) => strings_of(&objects.find("ConfigMap", namespace, name).ok_or_else(|| missing(name))?["data"]),
        None => Default::default(),
    };
    images.insert("plugin".to_owned(), image.whole.clone());
    let name = format!("{driver}-rbd-csi");
    let patch = |images: &Value, strategy: &Value| json!({"spec": {"imageSet": images, "controllerPlugin": {"deploymentStrategy": strategy}}});
    let one_at_a_time = json!({"type": "Recreate", "rollingUpdate": null});
    let files = vec![
        (
            IMAGES,
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}, "data": images}),
        ),
        (PATCH, patch(&json!({"name": name}), &one_at_a_time)),
        (WAY_BACK, patch(&spec["imageSet"], &one_at_a_time)),
    ];

    let mut plan = Plan { files, ..Plan::default() };
    let kubectl = |words: &[&str]| command(&[&["kubectl", "--namespace", namespace], words].concat());
    plan.step("Give the RBD driver images of its own.", [kubectl(&["apply", "--filename", IMAGES])]);
    plan.step(
        "Have the operator use them. Volumes stay mounted.",
        [kubectl(&["patch", "drivers.csi.ceph.io", driver, "--type", "merge", "--patch-file", PATCH])],
    );
    let workloads = [node.reference(), controller.reference()];
    let has_image = format!("jsonpath={{.spec.template.spec.containers[0].image}}={}", image.whole);
    let mut waits = vec![kubectl(&["wait", &workloads[0], &workloads[1], "--for", &has_image])];
    let is_manual = node.object["spec"]["updateStrategy"]["type"] == "OnDelete";
    waits.extend(workloads.iter().skip(is_manual.into()).map(|workload| kubectl(&["rollout", "status", workload])));
    plan.step("Wait for its pods.", waits);
    if is_manual {
        plan.notes
            .push(format!("Delete the pods of {} yourself. A node stages no new volume until then.", workloads[0]));
    }
    plan.notes.push(format!("If Helm or another tool owns the Driver object, put what {PATCH} sets there too."));
    Ok(plan)
}
