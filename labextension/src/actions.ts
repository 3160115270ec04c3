/** The verbs: each asks what it must, calls the server, and reports the outcome. None of them rejects. */

import { PathExt } from '@jupyterlab/coreutils';
import type { TranslationBundle } from '@jupyterlab/translation';

import { explain, type Problem, type SaveOrder, type Snapshot } from './api';
import { Dialogs } from './dialogs';
import * as forms from './forms';
import * as handoff from './handoff';
import { ensureKernel, requireKernel } from './kernel';
import type { Model } from './model';
import { RunningCells } from './running-cell';
import * as toasts from './toasts';
import type { Watcher } from './watcher';
import * as words from './words';

export class Actions {
  private readonly dialogs: Dialogs;
  private readonly runningCells = new WeakMap<Watcher, RunningCells>();

  constructor(
    private readonly model: Model,
    private readonly openNotebook: (path: string) => Promise<unknown>,
    private readonly trans: TranslationBundle
  ) {
    this.dialogs = new Dialogs(trans);
  }

  /** Called once for each notebook, as it opens. */
  adopt(watcher: Watcher): void {
    this.runningCells.set(watcher, new RunningCells(watcher.panel, this.trans));
    this.reportUnaskedFailures(watcher);
    const { panel } = watcher;
    void Promise.all([panel.context.ready, panel.sessionContext.ready]).then(async () => {
      // Notebook 7 also makes, and throws away, a panel in the page that asked to open it.
      const name = panel.isDisposed ? null : handoff.take(watcher.path);
      if (name !== null) {
        await this.load(watcher, name);
      }
    });
  }

  async save(watcher: Watcher, order: SaveOrder = {}): Promise<Problem | null> {
    const { model, trans } = this;
    const title = trans.__('The snapshot was not saved');
    try {
      const snapshot = await this.work(watcher, trans.__('Saving the kernel of %1', label(watcher)), kernel =>
        model.api.save(kernel, order)
      );
      const saved = trans.__('Saved “%1” (%2).', words.shorten(snapshot.name), words.size(snapshot.size_bytes));
      if (snapshot.warnings.length) {
        const heading = trans.__('What will not survive a load:');
        toasts.warn(`${saved} ${trans.__('Some of it will not survive a load.')}`, trans, () =>
          this.dialogs.warnings(trans.__('Saved with warnings'), heading, snapshot.warnings)
        );
      } else {
        toasts.succeeded(saved);
      }
      return null;
    } catch (error) {
      const problem = explain(error);
      const override = problem.code === 'name_taken' && !order.force ? trans.__('Replace It') : undefined;
      const again = await this.dialogs.problem(title, problem, override);
      return again ? this.save(watcher, { ...order, force: true }) : problem;
    }
  }

  async saveAs(watcher: Watcher): Promise<void> {
    let order = await forms.askName(this.trans);
    while (order && ['bad_request', 'name_taken'].includes((await this.save(watcher, order))?.code ?? '')) {
      order = await forms.askName(this.trans, order);
    }
  }

  /** Without a name it asks for one. */
  async load(watcher: Watcher, name?: string): Promise<void> {
    const { model, trans } = this;
    await this.reporting(trans.__('The snapshot was not loaded'), async () => {
      const chosen = name ?? (await this.choose(trans.__('Load a snapshot'), trans.__('Load'), watcher));
      if (chosen === null) {
        return;
      }
      const snapshot = await model.api.snapshot(chosen);
      const prepare = () => ensureKernel(watcher, model.services, trans);
      await (watcher.kernel?.connectionStatus === 'connected'
        ? watcher.during(prepare)
        : toasts.withProgress(watcher, trans.__('Starting a kernel for %1', label(watcher)), trans, prepare));
      const nothingToLose = watcher.status?.fresh || model.obstacle(watcher);
      if (nothingToLose || (await this.dialogs.confirmLoad(snapshot, PathExt.basename(watcher.path)))) {
        await this.replaceKernel(watcher, snapshot, false);
      }
    });
  }

  async openInNewNotebook(snapshot: Snapshot): Promise<void> {
    const { contents, kernelspecs, sessions } = this.model.services;
    await this.reporting(this.trans.__('The snapshot was not opened'), async () => {
      const inRoot = snapshot.notebook !== null && !snapshot.notebook.startsWith('/');
      const { path } = await contents
        .newUntitled({ type: 'notebook', path: inRoot ? PathExt.dirname(snapshot.notebook ?? '') : '' })
        .catch(() => contents.newUntitled({ type: 'notebook', path: '' }));
      // With its session running, the notebook opens without asking for a kernel. Any supervised one will do.
      const current = this.model.current;
      const name = (current?.status && current.kernel?.name) ?? kernelspecs.specs?.default;
      const session = await sessions.startNew(
        { path, name: PathExt.basename(path), type: 'notebook', kernel: { name } },
        { kernelConnectionOptions: { handleComms: false } }
      );
      session.dispose();
      handoff.leave(path, snapshot.name);
      await this.openNotebook(path);
    });
  }

  /** Without a name it asks for one. */
  async remove(name?: string): Promise<void> {
    const { model, trans } = this;
    await this.reporting(trans.__('The snapshot was not deleted'), async () => {
      const chosen = name ?? (await this.choose(trans.__('Delete a snapshot'), trans.__('Continue'), model.current));
      if (chosen !== null && (await this.dialogs.confirmRemove(chosen))) {
        await model.api.remove(chosen).finally(() => model.storeChanged.emit());
        toasts.succeeded(trans.__('Deleted “%1”.', words.shorten(chosen)));
      }
    });
  }

  async suspend(watcher: Watcher): Promise<void> {
    const { trans } = this;
    await this.reporting(trans.__('The kernel was not suspended'), async () => {
      const status = await this.change(watcher, 'suspend', trans.__('Suspending the kernel of %1', label(watcher)));
      if (status.state === 'suspended') {
        toasts.succeeded(trans.__('Freed %1 of GPU memory.', words.size(status.suspended_bytes)));
      } else {
        toasts.inform(trans.__('The kernel holds no GPU memory, so there was nothing to free.'));
      }
    });
  }

  async hibernate(watcher: Watcher): Promise<void> {
    const { trans } = this;
    await this.reporting(trans.__('The kernel was not hibernated'), () =>
      this.change(watcher, 'hibernate', trans.__('Hibernating the kernel of %1', label(watcher)))
    );
  }

  async resume(watcher: Watcher): Promise<void> {
    const { trans } = this;
    await this.reporting(trans.__('The kernel was not resumed'), async () => {
      const { warnings } = await this.change(watcher, 'resume', trans.__('Resuming the kernel of %1', label(watcher)));
      toasts.succeeded(trans.__('The kernel of %1 is running.', label(watcher)));
      if (warnings?.length) {
        await this.dialogs.warnings(trans.__('Resumed with warnings'), trans.__('What has changed:'), warnings);
      }
    });
  }

  async toggleTimer(watcher: Watcher): Promise<void> {
    let timer = watcher.status?.auto ? { every: 'off' } : await forms.askTimer(this.trans);
    while (timer && (await this.setTimer(watcher, timer))?.code === 'bad_request') {
      timer = await forms.askTimer(this.trans, timer);
    }
  }

  async status(watcher: Watcher): Promise<void> {
    const { model, trans } = this;
    await this.reporting(trans.__('The kernel’s status is not known'), async () => {
      const kernel = requireKernel(watcher, trans).id;
      const [status, snapshots] = await Promise.all([model.api.status(kernel), model.api.snapshots(watcher.path)]);
      await this.dialogs.status(status, snapshots[0]);
    });
  }

  async check(watcher: Watcher): Promise<void> {
    const { model, trans } = this;
    await this.reporting(trans.__('The kernel was not checked'), async () => {
      const title = trans.__('Checking the kernel of %1', label(watcher));
      await this.dialogs.check(await this.work(watcher, title, kernel => model.api.check(kernel)));
    });
  }

  private async setTimer(watcher: Watcher, timer: forms.Timer): Promise<Problem | null> {
    const { model, trans } = this;
    try {
      const { auto } = await watcher.during(() => model.api.auto(requireKernel(watcher, trans).id, timer));
      toasts.succeeded(
        auto
          ? trans.__('Saving every %1, and keeping the last %2.', words.duration(auto.seconds, trans), auto.keep)
          : trans.__('Periodic snapshots are off.')
      );
      return null;
    } catch (error) {
      const problem = explain(error);
      await this.dialogs.problem(trans.__('Periodic snapshots were not changed'), problem);
      return problem;
    }
  }

  private async replaceKernel(watcher: Watcher, snapshot: Snapshot, force: boolean): Promise<void> {
    const { model, trans } = this;
    const name = words.shorten(snapshot.name);
    let warnings: string[];
    try {
      ({ warnings } = await this.work(watcher, trans.__('Loading “%1”', name), kernel =>
        this.runningCells.get(watcher)!.follow(snapshot, () => model.api.load(kernel, snapshot.name, force))
      ));
    } catch (error) {
      const problem = explain(error);
      const override = !force && problem.hint.includes('--force') ? trans.__('Load Anyway') : undefined;
      if (await this.dialogs.problem(trans.__('The snapshot was not loaded'), problem, override)) {
        await this.replaceKernel(watcher, snapshot, true);
      }
      return;
    }
    toasts.succeeded(trans.__('Loaded “%1”.', name));
    if (warnings.length) {
      await this.dialogs.warnings(trans.__('Loaded with warnings'), trans.__('What differs from the save:'), warnings);
    }
  }

  private async choose(title: string, accept: string, watcher: Watcher | null): Promise<string | null> {
    const snapshots = await this.model.api.snapshots();
    if (snapshots.length === 0) {
      toasts.inform(this.trans.__('There are no snapshots yet.'));
      return null;
    }
    return forms.askSnapshot(title, accept, snapshots, watcher?.path ?? null, this.trans);
  }

  private change(watcher: Watcher, verb: 'suspend' | 'resume' | 'hibernate', title: string) {
    return this.work(watcher, title, kernel => this.model.api.change(kernel, verb));
  }

  private async work<T>(watcher: Watcher, title: string, request: (kernel: string) => Promise<T>): Promise<T> {
    const { model, trans } = this;
    const kernel = requireKernel(watcher, trans).id;
    try {
      return await toasts.withProgress(watcher, title, trans, () => request(kernel));
    } finally {
      model.storeChanged.emit();
      if (model.obstacle(null)) {
        void model.refreshHost(); // the user may have followed the remedy
      }
    }
  }

  private async reporting(title: string, action: () => Promise<unknown>): Promise<void> {
    try {
      await action();
    } catch (error) {
      await this.dialogs.problem(title, explain(error));
    }
  }

  /** A periodic snapshot that fails has no cell and no click to answer to. */
  private reportUnaskedFailures(watcher: Watcher): void {
    const { trans } = this;
    let reported: string | undefined;
    watcher.changed.connect(({ status }) => {
      const failure = status?.last_error;
      if (failure && failure.message !== reported) {
        const title = trans.__('An automatic action on the kernel of %1 failed', label(watcher));
        toasts.failed(title, trans, () => this.dialogs.problem(title, failure));
      }
      reported = status ? failure?.message : reported;
    });
  }
}

function label(watcher: Watcher): string {
  return words.shorten(PathExt.basename(watcher.path));
}
