//! An image that stays in the trash only for its clones keeps only the data that those clones read.

use crate::support::*;

const SIZE: i64 = 32 * MIB;

struct Family {
    parent: String,
    clone: String,
    /// The prefix of the names of the parent's data objects.
    prefix: String,
}

impl Family {
    /// Creates a parent and a clone that needs one object of the parent. The parent has seven more objects, which were
    /// written after the cloning.
    fn new(lab: &Lab, driver: &Driver, parameters: &[(&str, &str)]) -> Self {
        let parent = driver.new_volume(lab.request("parent", SIZE, parameters));
        lab.mark(&parent, 7);
        let clone = driver.new_volume(lab.copy_request("clone", 0, &parent));
        lab.fill_start(&parent, SIZE);
        lab.mark(&parent, 8);
        let prefix = lab.image_info(&parent)["block_name_prefix"].as_str().unwrap().to_owned();
        let family = Self { parent, clone, prefix };
        assert_eq!(family.parent_objects(lab), 8);
        family
    }

    fn parent_objects(&self, lab: &Lab) -> usize {
        lab.cluster.objects(&lab.pool).iter().filter(|name| name.starts_with(&self.prefix)).count()
    }

    fn assert_only_the_clones_data_stays(&self, lab: &Lab, driver: &Driver) {
        eventually("the parent keeps only the object that its clone reads", || self.parent_objects(lab) <= 1);
        assert_eq!(lab.first_byte(&self.clone), 7);
        retry(|| driver.delete(&self.clone));
        lab.assert_pool_empties();
    }
}

fn image_id_of(lab: &Lab, volume: &str) -> String {
    lab.image_info(volume)["id"].as_str().unwrap().to_owned()
}

/// The `rbd` program cannot read the metadata of an image in the trash.
fn is_trimmed(lab: &Lab, image_id: &str) -> bool {
    let pool = &lab.pool;
    lab.sh(&format!("rados -p {pool} getomapval rbd_header.{image_id} metadata_rbd-csi/volume /dev/stdout"))
        .contains("trimmed")
}

#[test]
fn a_deleted_volume_keeps_only_the_data_that_its_clone_reads() {
    let lab = Lab::new();
    let driver = lab.driver();
    let family = Family::new(&lab, &driver, &[]);
    driver.delete(&family.parent).unwrap();
    family.assert_only_the_clones_data_stays(&lab, &driver);
}

#[test]
fn the_old_image_of_a_moved_volume_keeps_only_the_data_that_its_clone_reads() {
    let lab = Lab::new();
    let (driver, new_pool) = (lab.driver(), lab.new_pool("new"));
    let family = Family::new(&lab, &driver, &[("imageFeatures", "layering")]);
    let checksum = lab.checksum(&lab.spec(&family.parent));
    lab.ask(&["move", &family.parent, "--pool", &new_pool]);
    family.assert_only_the_clones_data_stays(&lab, &driver);
    assert_eq!(lab.checksum(&driver.spec_of(&family.parent)), checksum);
}

#[test]
fn a_retained_parent_stays_whole_until_it_is_purged_and_then_cannot_be_undeleted() {
    let lab = Lab::new();
    let driver = lab.driver();
    let family = Family::new(&lab, &driver, &[("retention", "1h")]);
    let checksum = lab.checksum(&lab.spec(&family.parent));
    driver.delete(&family.parent).unwrap();
    lab.ask(&["undelete", &family.parent]);
    assert_eq!(lab.checksum(&lab.spec(&family.parent)), checksum);

    driver.delete(&family.parent).unwrap();
    lab.ask_until_done(&["purge", &family.parent]);
    assert_ne!(lab.operate(&["undelete", &family.parent]).0, 0);
    family.assert_only_the_clones_data_stays(&lab, &driver);
}

#[test]
fn a_parent_whose_trim_was_killed_cannot_be_undeleted_and_is_trimmed_by_the_next_controller() {
    let lab = Lab::alone(&[]);
    let first = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "trim.discard"));
    let family = Family::new(&lab, &first, &[("retention", "1s")]);
    first.delete(&family.parent).unwrap();
    eventually("the controller is about to discard the data", || first.is_paused());
    first.stop(rustix::process::Signal::KILL);
    assert_ne!(lab.operate(&["undelete", &family.parent]).0, 0);

    family.assert_only_the_clones_data_stays(&lab, &lab.driver());
}

#[test]
fn a_trimmed_parent_that_is_taken_out_of_the_trash_is_not_imported_as_a_volume() {
    let lab = Lab::new();
    let (driver, pool) = (lab.driver(), &lab.pool);
    let family = Family::new(&lab, &driver, &[]);
    let image_id = image_id_of(&lab, &family.parent);
    driver.delete(&family.parent).unwrap();
    eventually("the parent has been trimmed", || is_trimmed(&lab, &image_id));

    lab.sh(&format!("rbd trash restore {pool}/{image_id} --image rescued"));
    lab.assert_fails(&["import", &format!("{pool}/rescued")], 1, "kept only for its clones");
}

#[test]
fn a_parent_whose_trim_was_killed_is_not_imported_as_a_volume() {
    let lab = Lab::alone(&[]);
    let driver = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "trim.discard"));
    let family = Family::new(&lab, &driver, &[("retention", "1s")]);
    let image_id = image_id_of(&lab, &family.parent);
    driver.delete(&family.parent).unwrap();
    eventually("the controller is about to discard the data", || driver.is_paused());
    driver.stop(rustix::process::Signal::KILL);

    lab.sh(&format!("rbd trash restore {}/{image_id} --image rescued", lab.pool));
    lab.assert_fails(&["import", &format!("{}/rescued", lab.pool)], 1, "kept only for its clones");
}

#[test]
fn a_clone_reads_the_same_data_after_its_parent_and_grandparent_have_been_trimmed() {
    let lab = Lab::new();
    let driver = lab.driver();
    let family = Family::new(&lab, &driver, &[]);
    lab.mark_at(&family.clone, 5 * MIB, 9);
    let grandchild = driver.new_volume(lab.copy_request("grandchild", 0, &family.clone));
    let checksum = lab.checksum(&lab.spec(&grandchild));
    lab.fill_start(&family.clone, SIZE);

    for ancestor in [&family.clone, &family.parent] {
        let image_id = image_id_of(&lab, ancestor);
        retry(|| driver.delete(ancestor));
        eventually("the ancestor has been trimmed", || is_trimmed(&lab, &image_id));
    }
    assert_eq!(lab.checksum(&lab.spec(&grandchild)), checksum);
    lab.ask_until_done(&["flatten", &grandchild]);
    assert_eq!(lab.checksum(&lab.spec(&grandchild)), checksum);
    retry(|| driver.delete(&grandchild));
    lab.assert_pool_empties();
}
