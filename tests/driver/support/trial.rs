//! The shared setup of the tests that kill or pause a call at each of its fail points.

use super::*;

/// A private cluster with a driver and a snapshot, which the scenarios of one test share.
pub struct Trial {
    pub lab: Lab,
    /// The driver that is never killed or paused. It prepares the volumes and checks the results.
    pub steady: Driver,
    /// The ID of a snapshot whose first byte is 7. The test volumes are restored from it.
    pub seed: String,
}

impl Trial {
    pub fn new() -> Self {
        let lab = Lab::alone(&[]);
        let steady = lab.node("n1");
        let volume = steady.new_volume(lab.request("seed", MIB, &[]));
        lab.mark(&volume, 7);
        let seed = steady.snapshot("seed", &volume).unwrap();
        steady.delete(&volume).unwrap();
        Self { lab, steady, seed }
    }

    pub fn volume(&self, name: &str) -> String {
        retry(|| self.steady.create(self.lab.copy_request(name, MIB, &self.seed))).volume_id
    }

    pub fn volume_with_snapshot(&self, name: &str) -> (String, String) {
        let volume = self.volume(name);
        let snapshot = retry(|| self.steady.snapshot(name, &volume));
        (volume, snapshot)
    }

    /// Restores two volumes from the seed snapshot, for a group snapshot.
    pub fn pair(&self, name: &str) -> [String; 2] {
        ["a", "b"].map(|member| self.volume(&format!("{name} {member}")))
    }

    pub fn assert_data_and_delete(&self, id: &str) {
        assert_eq!(self.lab.first_byte(id), 7);
        retry(|| self.steady.delete(id));
    }

    pub fn assert_restores_and_delete(&self, snapshot: &str) {
        let copy = retry(|| self.steady.create(self.lab.copy_request(snapshot, 0, snapshot)));
        self.assert_data_and_delete(&copy.volume_id);
    }

    /// Runs the scenarios in parallel, and then checks that nothing is left in the pool.
    pub fn run(&self, scenarios: &[fn(&Self)]) {
        in_parallel(scenarios.len(), |index| scenarios[index](self));
        retry(|| self.steady.delete_snapshot(&self.seed));
        self.lab.assert_pool_empties();
    }
}
