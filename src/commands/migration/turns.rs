//! Limits how many volumes are copied at once, while any number wait to become idle.

use parking_lot::{Condvar, Mutex};

pub struct Turns {
    free: Mutex<usize>,
    returned: Condvar,
}

pub struct Turn<'a>(&'a Turns);

impl Turns {
    pub fn new(count: usize) -> Self {
        Self { free: Mutex::new(count), returned: Condvar::new() }
    }

    pub fn take(&self) -> Turn<'_> {
        let mut free = self.free.lock();
        self.returned.wait_while(&mut free, |free| *free == 0);
        *free -= 1;
        Turn(self)
    }

    pub fn try_take(&self) -> Option<Turn<'_>> {
        let mut free = self.free.lock();
        *free = free.checked_sub(1)?;
        Some(Turn(self))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.free.lock() += 1;
        self.0.returned.notify_one();
    }
}
