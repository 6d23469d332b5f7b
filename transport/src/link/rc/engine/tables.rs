//! Giving back the tables that only a busy link needs, so that an idle one costs little.
//!
//! A link that is busy once gives them back as others become busy, and those reuse the memory. One
//! that then needs them again keeps them until it has been idle for a tick, so that steady traffic
//! does not allocate.

use verbus_cm::Slot;

use super::Engine;
use crate::link::rc::state::Tables;

/// How many links may have tables that they have needed only once.
const GROWN_MAX: usize = 96;

impl Engine {
    /// Notes that a send QP has tables, which it did not have before.
    #[cold]
    pub fn note_growth(&mut self, slot: Slot) -> Option<()> {
        let send_qp = self.send_qps[slot].as_mut()?;
        if send_qp.tables == Tables::GivenBack {
            send_qp.tables = Tables::Kept;
            return None;
        }
        send_qp.tables = Tables::Listed;
        self.grown.push_back(slot);
        let oldest = (self.grown.len() > GROWN_MAX).then(|| self.grown.pop_front())??;
        (self.send_qps[oldest].as_ref()).filter(|it| it.tables == Tables::Listed)?;
        self.shrink(oldest, Tables::GivenBack)
    }

    /// Call at each tick. A QP `is_quiet` if nothing of its has completed since the last.
    pub fn tick_tables(&mut self, slot: Slot, is_quiet: bool) {
        if is_quiet {
            self.shrink(slot, Tables::Small);
        } else if let Some(link) = &mut self.links[slot]
            && let Some(state) = &mut link.one_sided
            && !std::mem::take(&mut state.is_recent)
        {
            self.shrink_one_sided(slot);
        }
    }

    fn shrink(&mut self, slot: Slot, tables: Tables) -> Option<()> {
        self.shrink_one_sided(slot);
        self.send_qps[slot].as_mut()?.shrink(slot, tables);
        Some(())
    }

    fn shrink_one_sided(&mut self, slot: Slot) -> Option<()> {
        let link = self.links[slot].as_deref_mut()?;
        let sends = &mut self.send_qps[slot].as_mut()?.sends;
        (link.one_sided).take_if(|it| it.is_empty() && !sends.is_closing_windows());
        if link.one_sided.is_none() {
            sends.shrink_custody();
        }
        Some(())
    }
}
