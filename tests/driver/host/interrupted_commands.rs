//! Kills and pauses `move`, `revert` and `flatten` at each of their writes. The volume must stay complete in exactly
//! one image. This must hold if the volume is used before the command is repeated, and whenever a paused command
//! resumes.

use crate::support::csi::*;
use crate::support::*;

/// Kills a command at its fail points, and then pauses it at them, each time on a new subject from `prepare`.
/// `meanwhile` runs while the command is dead or paused. `check` runs after a paused command has resumed and ended.
fn at_every_point<S: Sync + Send>(
    trial: &Trial,
    (what, usual_step): (&str, usize),
    prepare: impl Fn(&str) -> S,
    arguments: impl Fn(&S) -> Vec<String> + Sync,
    meanwhile: impl Fn(&S, &[&str]) + Sync,
    check: impl Fn(&S) + Sync,
) {
    for (variable, step) in [("RBD_CSI_KILL_AT", usual_step), ("RBD_CSI_STOP_AT", 2 * usual_step + 1)] {
        let mut cases = Vec::new();
        for point in (1..).step_by(rounds(step, 1)) {
            let subject = prepare(&format!("{what} {variable} {point}"));
            let words = arguments(&subject);
            let mut run =
                trial.lab.start(&Vec::from_iter(words.iter().map(String::as_str)), &[(variable, &point.to_string())]);
            let is_interrupted = run.is_interrupted();
            cases.push((subject, words, std::sync::Mutex::new(run)));
            if !is_interrupted {
                break;
            }
        }
        announce(&format!("{variable}: {} points in {what}", cases.len() - 1));
        assert!(cases.len() > 2);
        for batch in cases.chunks(8) {
            in_parallel(batch.len(), |index| {
                let (subject, words, run) = &batch[index];
                meanwhile(subject, &Vec::from_iter(words.iter().map(String::as_str)));
                run.lock().unwrap().finish();
                check(subject);
            });
        }
    }
}

fn words(all: &[&str]) -> Vec<String> {
    all.iter().map(ToString::to_string).collect()
}

/// Stages the volume, overwrites its start with `new`, and returns the old first byte. The staging must take the
/// volume's lock over from the interrupted command.
fn exchange_first_byte(trial: &Trial, id: &str, new: u8) -> u8 {
    let (spot, raw) = (trial.lab.spot(image_of(id)), block(Mode::SingleNodeWriter));
    retry(|| trial.steady.stage(id, &spot, &raw));
    let old = read_device(spot.staging.join(id), 0, 512)[0];
    write_device(spot.staging.join(id), 0, &[new; 512]).unwrap();
    trial.steady.take_down(id, &spot);
    old
}

/// Interrupts moves to a new pool in the lab `there`. That lab is either the trial's own lab or the lab of the cluster
/// `west`.
fn moving(trial: &Trial, there: &Lab, flag: &str, step: usize) {
    let pool = there.new_pool(&flag[2..]);
    let cluster = if std::ptr::eq(there, &trial.lab) { "--cluster=east" } else { "--cluster=west" };
    let images_of = |id: &str| {
        let listed = retry(|| trial.steady.call(ListVolumesRequest::default())).entries;
        listed.iter().filter(|entry| entry.volume.as_ref().unwrap().volume_id == id).count()
    };
    at_every_point(
        trial,
        (&format!("move {cluster} {flag}"), step),
        |name| trial.volume_with_snapshot(name),
        |(id, _)| words(&["move", id, cluster, flag, &pool]),
        |(id, _), again| {
            assert_eq!(exchange_first_byte(trial, id, 8), 7);
            assert_eq!(images_of(id), 1);
            trial.lab.ask_until_done(again);
            assert_eq!(exchange_first_byte(trial, id, 9), 8);
        },
        |(id, snapshot)| {
            assert_eq!((exchange_first_byte(trial, id, 9), images_of(id)), (9, 1));
            assert!(there.sh(&format!("rbd info {}", trial.steady.spec_of(id))).contains(&pool) || flag == "--pool");
            assert!(trial.steady.spec_of(id).starts_with(&pool) || flag != "--pool");
            trial.assert_restores_and_delete(snapshot);
            retry(|| trial.steady.delete_snapshot(snapshot).and(trial.steady.delete(id)));
        },
    );
    // A new driver clears the locks that the killed commands have left.
    let _next = trial.lab.driver();
    eventually("the new pool is empty", || there.cluster.objects(&pool).is_empty());
}

fn reverting(trial: &Trial) {
    let prepare = |name: &str| {
        let (id, snapshot) = trial.volume_with_snapshot(name);
        trial.lab.mark(&id, 8);
        (id, snapshot)
    };
    let meanwhile = |(id, _): &(String, String), again: &[&str]| {
        if trial.lab.record(id)["revert"].is_object() {
            let staged = trial.steady.stage(id, &trial.lab.spot(image_of(id)), &block(Mode::SingleNodeWriter));
            assert_refused(staged, Code::Aborted, "is being reverted");
        }
        trial.lab.ask_until_done(again);
        assert_eq!(exchange_first_byte(trial, id, 7), 7);
    };
    let check = |(id, snapshot): &(String, String)| {
        assert_eq!(trial.lab.first_byte(id), 7);
        let listed = trial.lab.ask(&["inspect", id])["volume"]["snapshots"].take();
        let undo = listed[1]["id"].as_str().unwrap();
        trial.lab.ask_until_done(&["revert", id, "--to", undo]);
        assert_eq!(trial.lab.first_byte(id), 8);
        retry(|| trial.steady.delete_snapshot(snapshot).and(trial.steady.delete(id)));
    };
    at_every_point(
        trial,
        ("revert", 3),
        prepare,
        |(id, snapshot)| words(&["revert", id, "--to", snapshot]),
        meanwhile,
        check,
    );
}

fn flattening(trial: &Trial) {
    let meanwhile = |id: &String, again: &[&str]| {
        assert_eq!(exchange_first_byte(trial, id, 8), 7);
        trial.lab.ask_until_done(again);
    };
    at_every_point(
        trial,
        ("flatten", 2),
        |name| trial.volume(name),
        |id| words(&["flatten", id]),
        meanwhile,
        |id| {
            assert_eq!((trial.lab.depth(id), trial.lab.first_byte(id)), (0, 8));
            retry(|| trial.steady.delete(id));
        },
    );
}

#[test]
fn a_move_to_another_pool_survives_kills_and_pauses() {
    Trial::new().run(&[|trial| moving(trial, &trial.lab, "--pool", 13)]);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_move_to_another_data_pool_survives_kills_and_pauses() {
    Trial::new().run(&[|trial| moving(trial, &trial.lab, "--data-pool", 13)]);
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_move_to_another_cluster_survives_kills_and_pauses() {
    Trial::new().run(&[|trial| {
        let (lab, far) = (&trial.lab, Lab::alone(&[]));
        lab.write_config(&serde_json::json!([entry("east", &lab.cluster), entry("west", &far.cluster)]));
        lab.write_credentials("west", &far.cluster);
        std::fs::write(lab.path("cluster-mapping.json"), r#"[{"clusterIDMapping": {"east": "west"}}]"#).unwrap();
        moving(trial, &far, "--pool", 13);
        std::fs::remove_file(lab.path("cluster-mapping.json")).unwrap();
    }]);
}

#[test]
fn a_revert_and_a_flatten_survive_kills_and_pauses() {
    Trial::new().run(&[reverting, flattening]);
}

#[test]
fn a_move_that_pauses_around_its_cutover_does_not_block_the_volume() {
    let trial = Trial::new();
    let new = trial.lab.new_pool("new");
    in_parallel(6, |case| {
        let (point, flag) =
            (["move.decide", "move.decided", "move.landed"][case % 3], ["--pool", "--data-pool"][case / 3]);
        let id = trial.volume(&format!("{point} {flag}"));
        let mut mover = trial.lab.start(&["move", &id, flag, &new], &[("RBD_CSI_STOP_BEFORE", point)]);
        assert!(mover.is_interrupted());
        // Nomad repeats CreateVolume for a volume that exists. The repeated call must not create a second volume.
        let again = trial.steady.create(trial.lab.copy_request(&format!("{point} {flag}"), MIB, &trial.seed));
        assert!(
            again.as_ref().map_or_else(|status| status.code() == Code::Aborted, |volume| volume.volume_id == id),
            "{again:?}"
        );
        assert_eq!(exchange_first_byte(&trial, &id, 8), 7);
        assert_ne!(mover.finish().0, Some(0));
        let spec = trial.steady.spec_of(&id);
        let has_moved = spec.starts_with(&new) || trial.lab.sh(&format!("rbd info {spec}")).contains("data_pool");
        assert_eq!((exchange_first_byte(&trial, &id, 9), has_moved), (8, point != "move.decide"));
        retry(|| trial.steady.delete(&id));
        trial.steady.delete(&id).unwrap();
    });
}
