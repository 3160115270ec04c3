/** Dialogs that ask for values. Each resolves to null if it is cancelled. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import type { TranslationBundle } from '@jupyterlab/translation';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { SaveOrder, Snapshot } from './api';
import * as words from './words';

type Values = Record<string, string>;

class Form extends ReactWidget implements Dialog.IBodyWidget<Values> {
  constructor(private readonly fields: React.ReactElement) {
    super();
  }

  getValue(): Values {
    const inputs = this.node.querySelectorAll<HTMLInputElement>('[name]');
    return Object.fromEntries([...inputs].map(input => [input.name, input.value]));
  }

  protected render(): React.ReactElement {
    return <div className="jp-gpusnap-dialog jp-gpusnap-form">{this.fields}</div>;
  }
}

async function ask(title: string, accept: string, fields: React.ReactElement, trans: TranslationBundle) {
  const { value } = await showDialog<Values>({
    title,
    body: new Form(fields),
    buttons: [Dialog.cancelButton({ label: trans.__('Cancel') }), Dialog.okButton({ label: accept })],
    focusNodeSelector: '[name]'
  });
  return value;
}

export async function askName(trans: TranslationBundle, earlier: SaveOrder = {}): Promise<SaveOrder | null> {
  const fields = (
    <>
      <label>
        {trans.__('Name')}
        <input
          name="name"
          className="jp-mod-styled"
          defaultValue={earlier.name}
          placeholder={trans.__('The notebook’s name and the time')}
        />
      </label>
      <label>
        {trans.__('Note')}
        <input name="note" className="jp-mod-styled" defaultValue={earlier.note} placeholder={trans.__('Optional')} />
      </label>
      <p className="jp-gpusnap-remedy">{trans.__('A snapshot of this notebook with the same name is replaced.')}</p>
    </>
  );
  const values = await ask(trans.__('Save a snapshot'), trans.__('Save'), fields, trans);
  return values && { name: values.name.trim() || undefined, note: values.note };
}

export interface Timer {
  every: string;
  keep?: number;
}

export async function askTimer(trans: TranslationBundle, earlier?: Timer): Promise<Timer | null> {
  const fields = (
    <>
      <label>
        {trans.__('Every')}
        <input name="every" className="jp-mod-styled" defaultValue={earlier?.every ?? '30 min'} required />
      </label>
      <label>
        {trans.__('Snapshots to keep')}
        <input name="keep" className="jp-mod-styled" type="number" min={1} defaultValue={earlier?.keep ?? 3} required />
      </label>
    </>
  );
  const values = await ask(trans.__('Save periodically'), trans.__('Turn On'), fields, trans);
  return values && { every: values.every, keep: Number(values.keep) };
}

export async function askSnapshot(
  title: string,
  accept: string,
  snapshots: Snapshot[],
  notebook: string | null,
  trans: TranslationBundle
): Promise<string | null> {
  const own = (snapshot: Snapshot) => notebook !== null && snapshot.notebook === notebook;
  const describe = (snapshot: Snapshot) => {
    const facts = [!own(snapshot) && snapshot.notebook, words.age(snapshot, trans), words.size(snapshot.size_bytes)];
    return `${snapshot.name} (${facts.filter(Boolean).join(', ')})`;
  };
  const group = (label: string, members: Snapshot[]) =>
    members.length > 0 && (
      <optgroup label={label}>
        {members.map(snapshot => (
          <option key={snapshot.id} value={snapshot.name}>
            {describe(snapshot)}
          </option>
        ))}
      </optgroup>
    );
  const others = snapshots.filter(snapshot => !own(snapshot));
  const fields = (
    <label>
      {trans.__('Snapshot')}
      <select name="name" className="jp-mod-styled">
        {group(trans.__('This notebook'), snapshots.filter(own))}
        {group(trans.__('Other notebooks'), others)}
      </select>
    </label>
  );
  return (await ask(title, accept, fields, trans))?.name ?? null;
}
